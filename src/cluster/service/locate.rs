//! Finds the node that has a VM or an action, by asking the nodes themselves.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::answerer::Answerer;
use super::peers::{Peer, Peers};
use super::questions::{Claim, Found, Question, Subject};
use crate::model::{Error, Result};

const MOST_REMEMBERED: usize = 100_000;
const MOVE_PATIENCE: Duration = Duration::from_secs(300);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);

pub struct Locator {
    peers: Arc<Peers>,
    answerer: Arc<Answerer>,
    /// The node that had each subject last. It is only asked first, and never believed unasked.
    remembered: Mutex<HashMap<Subject, String>>,
}

pub struct Location {
    pub peer: Arc<Peer>,
    pub found: Found,
}

/// What the nodes said at one time.
pub struct Survey {
    pub best: Option<Location>,
    /// A node that may have it and did not answer.
    silent: Option<String>,
}

impl Locator {
    pub fn new(peers: Arc<Peers>, answerer: Arc<Answerer>) -> Self {
        Self { peers, answerer, remembered: Mutex::default() }
    }

    /// Waits for the end of a move. Returns nothing only if every node has said that it lacks the subject.
    pub async fn locate(&self, subject: &Subject) -> Result<Option<Location>> {
        let begun = Instant::now();
        let mut has_looked_twice = false;
        loop {
            let Survey { best, silent } = self.survey(subject).await;
            match (best.as_ref().map(|best| best.found.claim), silent) {
                (Some(Claim::Moving), _) if begun.elapsed() > MOVE_PATIENCE => {
                    return Err(Error::unavailable("its VM is still moving").safe("nothing was changed"));
                }
                (Some(Claim::Moving), _) => tokio::time::sleep(ASK_AGAIN_AFTER).await,
                (None | Some(Claim::Weak), Some(node)) => {
                    return Err(Error::unavailable(format!(
                        "it may be on the node {node}, which does not answer"
                    ))
                    .safe("nothing was changed")
                    .hint("kubectl get microvms, and the same again in a moment"));
                }
                // The nodes are not all asked at one instant, and a VM may have slipped between two answers.
                (None, None) if !has_looked_twice => has_looked_twice = true,
                _ => return Ok(best),
            }
        }
    }

    pub async fn survey(&self, subject: &Subject) -> Survey {
        let own = self.answerer.find(subject).map(|found| Location { peer: self.peers.own.clone(), found });
        let mut survey = Survey { best: own, silent: None };
        let remembered = self.remembered.lock().get(subject).cloned();
        let (first, rest): (Vec<_>, Vec<_>) =
            self.peers.others().into_iter().partition(|peer| Some(peer.name()) == remembered.as_deref());
        for peers in [first, rest] {
            let mut answers =
                FuturesUnordered::from_iter(peers.into_iter().map(|peer| self.ask(peer, subject)));
            while survey.best.as_ref().is_none_or(|best| best.found.claim != Claim::Owner)
                && let Some((peer, answer)) = answers.next().await
            {
                match answer {
                    Ok(Some(found))
                        if survey.best.as_ref().is_none_or(|best| best.found.claim < found.claim) =>
                    {
                        self.remember(subject, &peer);
                        survey.best = Some(Location { peer, found });
                    }
                    Err(_) if !peer.member.is_drained => survey.silent = Some(peer.name().into()),
                    _ => {}
                }
            }
        }
        survey
    }

    async fn ask(&self, peer: Arc<Peer>, subject: &Subject) -> (Arc<Peer>, Result<Option<Found>>) {
        if peer.is_down() {
            return (peer, Err(Error::unavailable("it is down")));
        }
        let answer = self.peers.ask(&peer, &Question::Locate(subject.clone())).await;
        (peer, answer)
    }

    fn remember(&self, subject: &Subject, peer: &Peer) {
        let mut remembered = self.remembered.lock();
        if remembered.len() >= MOST_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(subject.clone(), peer.name().into());
    }
}
