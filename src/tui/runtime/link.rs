//! The way to one orchestrator, and from it to another when the operator switches context.

use crate::api::{Client, TOKEN_VARIABLE};
use crate::host::contexts;
use crate::host::settings::Settings;
use crate::model::{Error, LOCAL_CONTEXT, Name, Remote, Result};

#[derive(Clone)]
pub struct Link {
    pub client: Client,
    /// What it takes to start an orchestrator.
    pub settings: Settings,
}

impl Link {
    pub fn context(&self) -> Option<String> {
        self.settings.context.as_ref().map(|remote| remote.name.clone())
    }

    pub fn known_contexts(&self) -> Vec<String> {
        let known = contexts::read(&self.settings).unwrap_or_default().contexts;
        [LOCAL_CONTEXT].into_iter().chain(known.keys().map(Name::as_str)).map(String::from).collect()
    }

    /// The link to another context, where this is the one that the console started with. `TORPOR_TOKEN` was
    /// meant for this one, so no other host is sent it.
    pub fn switch_to(&self, name: &str) -> Result<Self> {
        let context = contexts::read(&self.settings)?.find(name)?;
        let is_same = context.as_ref().map(|remote| &remote.entry.url)
            == self.settings.context.as_ref().map(|remote| &remote.entry.url);
        let client = match (&context, &self.settings.context) {
            (None, None) => self.client.clone(),
            (Some(remote), first) => {
                let took_it = first
                    .as_ref()
                    .is_some_and(|first| first.takes_token_variable && first.name == remote.name);
                Client::remote(&Remote { takes_token_variable: is_same && took_it, ..remote.clone() })?
            }
            (None, Some(_)) if std::env::var_os(TOKEN_VARIABLE).is_some() => {
                return Err(Error::conflict(format!("{TOKEN_VARIABLE} is for another host"))
                    .hint("a console without it, where each context uses its own token"));
            }
            (None, Some(_)) => {
                if self.settings.remote_socket.is_none() {
                    crate::host::files::create_private_dir(&self.settings.home)?;
                }
                Client::new(&self.settings.socket())?
            }
        };
        Ok(Self { client, settings: Settings { context, ..self.settings.clone() } })
    }
}
