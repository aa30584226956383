//! Sends the catalog's queued webhooks. Each receiver has a task of its own, so none can hold up another.

mod refusal;
mod signature;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use refusal::Refusal;
use reqwest::{Url, header, redirect};
use signature::Key;
use tokio::task::JoinSet;

use crate::fleet::Fleet;
use crate::host::packages::{Package, install_hint};
use crate::host::settings::Settings;
use crate::host::{self, files, socket};
use crate::model::units::{DAY, Span};
use crate::model::{Context, Delivery, Error, Name, Result, Timestamp, WebhookConfig};

const ANSWER_LIMIT: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(3600);
/// However long its queue, a receiver that keeps failing is left alone for up to this between attempts.
const LONGEST_REST: Duration = Duration::from_secs(10);
const GIVE_UP_AFTER: Duration = DAY.saturating_mul(3);
const OVERFLOW_CHECK_INTERVAL: Duration = Duration::from_secs(60);

pub struct Receiver {
    name: Name,
    url: Url,
    key: Key,
    http: reqwest::Client,
}

/// Fails on a receiver that could never be sent anything.
pub fn receivers(settings: &Settings) -> Result<Vec<Receiver>> {
    let receivers = settings.config.webhooks.iter().map(|(name, config)| {
        Receiver::new(name, config, settings).with_context(|| format!("cannot use [webhooks.{name}]"))
    });
    receivers.collect()
}

/// They send until the set is dropped.
pub fn start(fleet: &Arc<Fleet>, receivers: Vec<Receiver>) -> JoinSet<()> {
    // The messages that an old catalog has queued may have been sent since.
    if fleet.store.health().is_err() {
        return JoinSet::new();
    }
    if let Err(error) = drop_old_messages(fleet) {
        tracing::warn!("{error}");
    }
    receivers.into_iter().map(|receiver| receiver.deliver_forever(fleet.clone())).collect()
}

/// This also clears the queue of a receiver that has left the configuration, in time.
fn drop_old_messages(fleet: &Fleet) -> Result<()> {
    let catalog = &fleet.store.catalog;
    let cutoff =
        Timestamp::from_millis(host::now().millis().saturating_sub(GIVE_UP_AFTER.as_millis() as u64));
    for (receiver, oldest) in catalog.oldest_deliveries()? {
        if oldest < cutoff {
            tracing::warn!(
                "gave up on the messages to {receiver} that are older than {}",
                Span(GIVE_UP_AFTER)
            );
        }
    }
    catalog.commit_lazily(|transaction| transaction.delete_deliveries_before(cutoff))
}

impl Receiver {
    fn new(name: &Name, config: &WebhookConfig, settings: &Settings) -> Result<Self> {
        let url = Url::parse(config.url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| Error::invalid("its url is not an http or https address"))?;
        let key = match (&config.secret, &config.secret_file) {
            (Some(secret), None) => secret.parse()?,
            (None, Some(file)) => {
                String::from_utf8_lossy(&files::read_limited(&settings.beside_config(file), 4096)?).parse()?
            }
            _ => return Err(Error::invalid("it needs one of secret and secret_file").hint(signature::RECIPE)),
        };
        socket::install_tls_provider();
        // A redirect would send the payload somewhere that nobody configured.
        let mut http = reqwest::Client::builder().redirect(redirect::Policy::none()).timeout(ANSWER_LIMIT);
        if url.scheme() == "http" {
            http = http.tls_certs_only([]);
        }
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
            http = http.no_proxy();
        }
        let http = http.user_agent(concat!("torpor/", env!("CARGO_PKG_VERSION"))).build();
        let http = http.map_err(|error| {
            Error::failed(socket::root_cause(&error)).hint(install_hint(Package::CaCertificates))
        })?;
        Ok(Self { name: name.clone(), url, key, http })
    }

    async fn deliver_forever(self, fleet: Arc<Fleet>) {
        let mut queued = fleet.watch_outbox();
        let mut failures = 0;
        loop {
            queued.mark_unchanged();
            match self.step(&fleet).await {
                Ok(Step::Delivered) => {
                    if failures > 0 {
                        tracing::info!("the webhook receiver {} answers again", self.name);
                    }
                    failures = 0;
                }
                Ok(Step::Wait(time)) => drop(tokio::time::timeout(time, queued.changed()).await),
                Err(Refusal::Gone) => return self.hold_queue(&fleet).await,
                Err(Refusal::Temporary { error, retry_after }) => {
                    if failures == 0 {
                        tracing::warn!(
                            "cannot reach the webhook receiver {}, and will try again: {error}",
                            self.name
                        );
                    }
                    // `Retry-After` speaks for the receiver, so newer messages wait too.
                    tokio::time::sleep(back_off(failures).min(LONGEST_REST).max(retry_after)).await;
                    failures = failures.saturating_add(1);
                }
            }
        }
    }

    /// Sends nothing until a reload replaces this task. Messages are still queued, so it warns when the queue overflows.
    async fn hold_queue(&self, fleet: &Fleet) {
        let name = &self.name;
        tracing::warn!(
            "the webhook receiver {name} answered 410 Gone, so its messages stay queued until the next reload; \
             mend or remove [webhooks.{name}], and run torpor reload"
        );
        let oldest_message = || {
            let queues = fleet.store.catalog.oldest_deliveries().ok()?;
            queues.into_iter().find(|(receiver, _)| receiver == name).map(|(_, oldest)| oldest)
        };
        let first = oldest_message();
        while oldest_message() <= first {
            tokio::time::sleep(OVERFLOW_CHECK_INTERVAL).await;
        }
        tracing::warn!(
            "the queue of the webhook receiver {name} is full, so each new message drops the oldest"
        );
    }

    /// A crash between the answer and the commit sends the message again, under the same id.
    async fn step(&self, fleet: &Fleet) -> Result<Step, Refusal> {
        let catalog = &fleet.store.catalog;
        let Some(mut delivery) = catalog.next_delivery(&self.name)? else { return Ok(Step::Wait(DAY)) };
        // A longer wait than any that is ever set means that the host's date was put back.
        let wait = delivery.due.since(host::now());
        if !wait.is_zero() && wait <= 2 * SLOWEST_RETRY {
            return Ok(Step::Wait(wait));
        }
        let sent = self.send(&delivery).await;
        let delete =
            || catalog.commit_lazily(|transaction| transaction.delete_delivery(&self.name, &delivery.id));
        match &sent {
            Ok(()) => delete()?,
            Err(Refusal::Gone) => {}
            Err(_) if host::now().since(delivery.created_at) >= GIVE_UP_AFTER => {
                delete()?;
                tracing::warn!("gave up on {} to {} after {}", delivery.id, self.name, Span(GIVE_UP_AFTER));
            }
            Err(Refusal::Temporary { retry_after, .. }) => {
                let jitter = 1.0 + f64::from(host::random::<1>()[0]) / 1024.0;
                delivery.due = host::now() + back_off(delivery.attempts).mul_f64(jitter).max(*retry_after);
                delivery.attempts += 1;
                catalog.commit_lazily(|transaction| transaction.postpone_delivery(&self.name, &delivery))?;
            }
        }
        sent.map(|()| Step::Delivered)
    }

    async fn send(&self, Delivery { id, body, .. }: &Delivery) -> Result<(), Refusal> {
        let seconds = host::now().millis() / 1000;
        let request = self.http.post(self.url.clone()).header(header::CONTENT_TYPE, "application/json");
        let request = request.header("webhook-id", id).header("webhook-timestamp", seconds);
        let request =
            request.header("webhook-signature", self.key.sign(id, seconds, body)).body(body.clone());
        let response = request.send().await;
        let response =
            response.map_err(|error| Error::unavailable(socket::root_cause(&error.without_url())))?;
        Refusal::of(&response).map_or(Ok(()), Err)
    }
}

enum Step {
    Delivered,
    /// Nothing is due for this long, unless more is queued.
    Wait(Duration),
}

fn back_off(failures: u32) -> Duration {
    FIRST_RETRY.saturating_mul(2u32.saturating_pow(failures)).min(SLOWEST_RETRY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_slow_down_to_one_an_hour() {
        assert_eq!(
            [0, 1, 5, 12, u32::MAX].map(|failures| back_off(failures).as_secs()),
            [1, 2, 32, 3600, 3600]
        );
    }
}
