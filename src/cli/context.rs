//! Verbs for the other hosts that this user works with: `context add`, `ls`, `use` and `rm`.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use serde::Serialize;

use super::table::table;
use super::{Invocation, Verb, output};
use crate::api::{self, Client, TOKEN_VARIABLE};
use crate::host::contexts;
use crate::model::{
    ContextEntry, Contexts, Error, ErrorKind, Fingerprint, LOCAL_CONTEXT, Name, Remote, RemoteUrl, Result,
    text,
};

/// Add, list, choose and remove the other hosts that you work with
///
/// Every verb and the console use the current context, unless --context or TORPOR_CONTEXT names another.
/// The context `local` is this machine's own fleet.
#[derive(Args)]
#[command(after_help = "Examples:
  TORPOR_TOKEN=... torpor context add prod https://torpor.example.com:7420
  torpor context add lab ssh://me@lab.example.com
  torpor context use prod")]
pub struct Context {
    #[command(subcommand)]
    verb: ContextVerb,
}

#[derive(Subcommand)]
enum ContextVerb {
    Add(Add),
    /// List contexts, without their tokens
    #[command(alias = "list")]
    Ls,
    /// Make a context the current one
    Use {
        name: Name,
    },
    /// Forget a context and its token
    #[command(alias = "remove")]
    Rm {
        name: Name,
    },
}

/// Add a host, and keep the token in TORPOR_TOKEN for it
///
/// A certificate that this machine's roots do not vouch for is pinned: no other is accepted later.
#[derive(Args)]
struct Add {
    /// What to call it
    name: Name,
    /// https://HOST[:PORT], or ssh://[USER@]HOST[:PORT]
    url: RemoteUrl,
    /// Pin this certificate, as torpor status prints it on the host, and send nothing if the host shows another
    #[arg(long, value_name = "SHA256")]
    fingerprint: Option<Fingerprint>,
    /// Replace the context of this name; its token is kept if its URL is
    #[arg(long)]
    replace: bool,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    /// Absent for this machine.
    url: Option<RemoteUrl>,
    current: bool,
    fingerprint: Option<Fingerprint>,
    has_token: bool,
}

fn listed(contexts: &Contexts, name: &str) -> Listed {
    let entry = contexts.contexts.iter().find(|(known, _)| known.as_str() == name).map(|(_, entry)| entry);
    Listed {
        name: name.into(),
        url: entry.map(|entry| entry.url.clone()),
        current: contexts.current.as_ref().map_or(LOCAL_CONTEXT, Name::as_str) == name,
        fingerprint: entry.and_then(|entry| entry.fingerprint.clone()),
        has_token: entry.is_some_and(|entry| entry.token.is_some()),
    }
}

impl Verb for Context {
    const IS_LOCAL: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        match self.verb {
            ContextVerb::Add(add) => add.run(call).await,
            ContextVerb::Ls => list(call),
            ContextVerb::Use { name } => {
                let chosen = contexts::change(&call.settings, |contexts| {
                    contexts.current = contexts.find(name.as_str())?.map(|_| name.clone());
                    Ok(listed(contexts, name.as_str()))
                });
                call.report(&chosen?, |_| format!("using {name}"))
            }
            ContextVerb::Rm { name } => remove(call, &name),
        }
    }
}

fn list(call: &Invocation) -> Result<ExitCode> {
    let contexts = contexts::read(&call.settings)?;
    let names = [LOCAL_CONTEXT].into_iter().chain(contexts.contexts.keys().map(Name::as_str));
    call.report(&Vec::from_iter(names.map(|name| listed(&contexts, name))), |all| {
        let rows = all.iter().map(|context| {
            [
                if context.current { "*" } else { "" }.into(),
                context.name.clone(),
                context.url.as_ref().map_or("this machine".into(), ToString::to_string),
                if context.has_token { "kept" } else { "-" }.into(),
                output::or_absent(context.fingerprint.as_ref().map(|pin| format!("{:.23}", pin.to_string()))),
            ]
        });
        table(["CURRENT", "NAME", "URL", "TOKEN", "PINNED"], rows)
    })
}

fn remove(call: &Invocation, name: &Name) -> Result<ExitCode> {
    let removed = contexts::change(&call.settings, |contexts| {
        contexts.find(name.as_str())?.ok_or_else(is_built_in)?;
        let removed = listed(contexts, name.as_str());
        contexts.contexts.remove(name);
        contexts.current.take_if(|current| current == name);
        Ok(removed)
    })?;
    if removed.current {
        output::warn("that was the current context, so verbs now act on this machine");
    }
    call.report(&removed, |_| format!("removed {name}"))
}

fn is_built_in() -> Error {
    Error::conflict(format!("the context {LOCAL_CONTEXT} always stands for this machine"))
}

impl Add {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let name = &self.name;
        let former = contexts::read(&call.settings)?.contexts.remove(name);
        if name.as_str() == LOCAL_CONTEXT {
            return Err(is_built_in());
        } else if former.is_some() && !self.replace {
            return Err(Error::conflict(format!("there is a context {name} already"))
                .hint("another name, or --replace"));
        }
        let former = former.filter(|former| former.url == self.url);
        let fingerprint = self.pin(former.as_ref()).await?;
        // Over ssh the caller is a Unix user, so a token that is set was meant for some other host.
        let given = std::env::var_os(TOKEN_VARIABLE).filter(|_| !matches!(self.url, RemoteUrl::Ssh { .. }));
        let given =
            given.map(|token| Ok::<_, Error>(text::decode(token.as_encoded_bytes())?.trim().to_owned()));
        let token = given.transpose()?.or(former.and_then(|former| former.token));
        let mut entry = ContextEntry { url: self.url.clone(), announced_url: None, fingerprint, token };
        let greeting = greet(name, &mut entry).await.map_err(|error| error.safe("no context was changed"))?;
        let added = contexts::change(&call.settings, |contexts| {
            contexts.contexts.insert(name.clone(), entry);
            Ok(listed(contexts, name.as_str()))
        })?;
        if let (Some(pinned), None) = (&added.fingerprint, &self.fingerprint) {
            output::note(format!(
                "pinned the certificate {pinned}\ncompare it with what torpor status prints on that host"
            ));
        }
        call.report(&added, |_| format!("added {name}{greeting}"))
    }

    /// The certificate to pin, if the host needs one.
    async fn pin(&self, former: Option<&ContextEntry>) -> Result<Option<Fingerprint>> {
        let RemoteUrl::Https { host, port } = &self.url else {
            return match self.fingerprint {
                Some(_) => Err(Error::invalid("--fingerprint applies only to an https:// URL")),
                None => Ok(None),
            };
        };
        let shown = api::examine_certificate(host, *port).await?;
        // A kept token must not go to a host that nobody has vouched for.
        let pinned_before = former.and_then(|former| former.fingerprint.as_ref());
        let expected = self.fingerprint.as_ref().or(pinned_before);
        let is_expected = match expected {
            _ if self.fingerprint.is_none() && shown.is_vouched_for => return Ok(None),
            Some(expected) => *expected == shown.fingerprint,
            None => former.is_none(),
        };
        if !is_expected {
            let message = format!(
                "{} shows the certificate {}, which is not the expected one",
                self.url, shown.fingerprint
            );
            return Err(Error::new(ErrorKind::Forbidden, message)
                .safe("nothing was sent to it, and no context was changed")
                .hint("--fingerprint with what torpor status prints on that host"));
        }
        Ok(Some(shown.fingerprint))
    }
}

/// Tries the context, learns the URL that the host's webhooks give, and says who the user is there.
async fn greet(name: &Name, entry: &mut ContextEntry) -> Result<String> {
    if entry.token.is_none() && !matches!(entry.url, RemoteUrl::Ssh { .. }) {
        return Ok(format!("; it has no token, so each call needs {TOKEN_VARIABLE}"));
    }
    let client = Client::remote(&Remote {
        name: name.to_string(),
        entry: entry.clone(),
        takes_token_variable: false,
    })?;
    client.allow_start();
    let caller = client.caller().await?;
    entry.announced_url = client.addresses().await?.url.parse().ok();
    Ok(format!(", where you are {}", text::escape(&caller.name)))
}
