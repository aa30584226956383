//! Verbs for bearer tokens: `token create`, `token ls` and `token revoke`.

use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::table::table;
use super::{Invocation, Verb, output};
use crate::model::units::Span;
use crate::model::{Name, Result, Role, Timestamp, TokenRequest};

/// Create, list and revoke the tokens that people and agents call with
///
/// A client sends the token in TORPOR_TOKEN, and then has its rights in place of its Unix user's.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor token create billing-bot --role agent --namespace billing
  torpor token create dana --role approver --expires 30d
  torpor token revoke dana")]
pub struct Token {
    #[command(subcommand)]
    verb: TokenVerb,
}

#[derive(Subcommand)]
enum TokenVerb {
    /// Make a token and print it, this once
    Create {
        /// The name that its holder acts under
        name: Name,
        /// viewer, agent, approver, operator or runner
        #[arg(long)]
        role: Role,
        /// Where the role holds; repeat it for several [default: every namespace]
        #[arg(long = "namespace", value_name = "NAMESPACE", value_delimiter = ',')]
        namespaces: Vec<Name>,
        /// How long it lasts [default: until it is revoked]
        #[arg(long, value_name = "DURATION", alias = "expires-in")]
        expires: Option<Span>,
    },
    /// List tokens, without their secrets
    #[command(alias = "list")]
    Ls,
    /// End a token, with every stream that it has open
    #[command(alias = "rm")]
    Revoke { name: Name },
}

impl Verb for Token {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        match self.verb {
            TokenVerb::Create { name, role, namespaces, expires } => {
                let namespaces = if namespaces.is_empty() { None } else { Some(namespaces) };
                call.report(
                    &client
                        .create_token(&TokenRequest { name, role, namespaces, expires_in: expires })
                        .await?,
                    |new| {
                        let scope = scope(&new.details.grant.namespaces);
                        output::note(format!(
                            "role {role}, namespaces {scope}; the token cannot be shown again"
                        ));
                        new.token.clone()
                    },
                )
            }
            TokenVerb::Ls => call.list(&client.tokens().await?, "there are no tokens", |tokens| {
                let rows = tokens.iter().map(|token| {
                    let role = token.grant.role.to_string();
                    let scope = scope(&token.grant.namespaces);
                    [
                        token.name.to_string(),
                        role,
                        scope,
                        token.created_by.clone(),
                        output::age(token.created_at),
                        expiry(token.expires_at),
                    ]
                });
                table(["NAME", "ROLE", "NAMESPACES", "CREATED BY", "AGE", "EXPIRES"], rows)
            }),
            TokenVerb::Revoke { name } => {
                call.report(&client.revoke_token(&name).await?, |token| format!("revoked {}", token.name))
            }
        }
    }
}

fn expiry(expires_at: Option<Timestamp>) -> String {
    match expires_at {
        Some(at) if at <= crate::host::now() => "expired".into(),
        Some(at) => output::time_left(at),
        None => "never".into(),
    }
}

fn scope(namespaces: &Option<Vec<Name>>) -> String {
    namespaces.as_ref().map_or("*".into(), |names| Vec::from_iter(names.iter().map(Name::as_str)).join(","))
}
