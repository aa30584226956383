//! One run of `torpor-guest paths`. No line of its answer is longer than a fixed limit.

use bytes::{Bytes, BytesMut};
use tokio::sync::mpsc;

use super::session::broke_protocol;
use super::{Guest, hung_up, tame, unexpected};
use crate::guest::wire::{self, PathEntry, PathFault, PathReply, PathRequest};
use crate::model::{AGENT_PATH, Command, Control, Error, Output, Result};

const LONGEST_LINE: usize = 128 << 10;
/// Linux takes no longer argument.
const LONGEST_REQUEST: usize = 128 << 10;

pub enum PathError {
    /// The tool says why the operation cannot be done.
    Refused(PathFault, String),
    /// The tool could not be reached.
    Lost(Error),
}

impl From<Error> for PathError {
    fn from(error: Error) -> Self {
        Self::Lost(error)
    }
}

/// Dropping it closes the tool's stdin, and kills it if it still runs.
pub struct PathTool {
    stdin: Option<mpsc::Sender<Bytes>>,
    control: mpsc::Sender<Control>,
    output: mpsc::Receiver<Output>,
    unread: BytesMut,
    has_finished: bool,
}

impl PathTool {
    pub async fn start(guest: &Guest, request: &PathRequest) -> Result<Self> {
        // The tool came with jobs, and has no capability of its own.
        guest.require_capability(wire::RUNS_JOBS)?;
        let request = String::from_utf8_lossy(&wire::json(request)).into_owned();
        if request.len() >= LONGEST_REQUEST {
            return Err(Error::invalid("the path or its metadata is too long"));
        }
        let Command { stdin, control, output, .. } =
            guest.spawn_tool("paths", vec![AGENT_PATH.into(), "paths".into(), request]).await?;
        Ok(Self { stdin: Some(stdin), control, output, unread: BytesMut::new(), has_finished: false })
    }

    /// The next line of the answer, or `None` after the last. Cancel-safe.
    pub async fn reply(&mut self) -> Result<Option<PathReply>, PathError> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                let reply =
                    serde_json::from_slice(&self.unread.split_to(end + 1)).map_err(|_| unexpected())?;
                self.has_finished |= matches!(reply, PathReply::Done | PathReply::Failed { .. });
                return match reply {
                    PathReply::Done => Ok(None),
                    PathReply::Failed { fault, message } => Err(PathError::Refused(fault, tame(&message))),
                    reply => Ok(Some(reply)),
                };
            }
            if self.unread.len() > LONGEST_LINE {
                return Err(broke_protocol("an endless line").into());
            }
            let more = self.receive().await?.ok_or_else(unexpected)?;
            self.unread.extend_from_slice(&more);
        }
    }

    pub async fn entry(&mut self) -> Result<PathEntry, PathError> {
        let Some(PathReply::Entry(entry)) = self.reply().await? else { return Err(unexpected().into()) };
        Ok(entry)
    }

    /// The next part of a file that is being read, or `None` at its end.
    pub async fn content(&mut self) -> Result<Option<Bytes>> {
        if self.unread.is_empty() { self.receive().await } else { Ok(Some(self.unread.split().freeze())) }
    }

    async fn receive(&mut self) -> Result<Option<Bytes>> {
        match self.output.recv().await {
            Some(Output::Stdout(bytes)) => Ok(Some(bytes)),
            Some(Output::Exit(0)) => {
                self.has_finished = true;
                Ok(None)
            }
            Some(Output::Stderr(words)) => Err(Error::failed(tame(String::from_utf8_lossy(&words).trim()))),
            Some(Output::Exit(status)) => {
                Err(Error::failed(format!("the guest's file tool ended with status {status}")))
            }
            Some(Output::Lost(reason)) => Err(reason),
            None => Err(hung_up()),
        }
    }

    /// Sends the next part of a file that is being written.
    pub async fn write(&mut self, bytes: Bytes) -> Result<(), PathError> {
        match &self.stdin {
            Some(stdin) if stdin.send(bytes).await.is_ok() => Ok(()),
            // The tool has ended, and its answer says why.
            _ => self.reply().await.and(Err(unexpected().into())),
        }
    }

    pub fn end_input(&mut self) {
        self.stdin = None;
    }
}

impl Drop for PathTool {
    fn drop(&mut self) {
        if !self.has_finished {
            let _ = self.control.try_send(Control::Signal(libc::SIGKILL));
        }
    }
}
