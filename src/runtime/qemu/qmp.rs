//! QEMU's control protocol: a JSON object a line, with events in between the replies.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use crate::model::{Context, Error, Result};

pub struct Qmp {
    lines: Lines<BufReader<UnixStream>>,
    pub version: String,
    /// Numbers requests, so that the reply to one that was given up on is not taken for a later one's.
    last_id: u64,
    /// The latest status that a `MIGRATION` event gave.
    migration: String,
    /// The guest may have stopped since its status was last asked for. It starts out true, because
    /// events from before this connection are lost.
    may_have_stopped: bool,
}

impl Qmp {
    pub async fn new(stream: UnixStream) -> Result<Self> {
        let last_id = u64::from(u32::from_le_bytes(crate::host::random()));
        let mut qmp = Self {
            lines: BufReader::new(stream).lines(),
            version: String::new(),
            last_id,
            migration: String::new(),
            may_have_stopped: true,
        };
        while qmp.version.is_empty() {
            if let Some(version) = qmp.receive().await?.pointer("/QMP/version/qemu") {
                qmp.version = format!("{}.{}.{}", version["major"], version["minor"], version["micro"]);
            }
        }
        qmp.execute("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub async fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.last_id += 1;
        let request =
            json!({ "execute": command, "arguments": arguments, "id": self.last_id }).to_string() + "\n";
        self.lines.get_mut().write_all(request.as_bytes()).await.context("cannot reach QEMU")?;
        loop {
            let mut reply = self.receive().await?;
            if reply["id"] != self.last_id {
                continue;
            }
            return match reply.pointer("/error/desc").and_then(Value::as_str) {
                Some(refusal) => Err(Error::failed(format!("QEMU refused {command}: {refusal}"))),
                None => Ok(reply["return"].take()),
            };
        }
    }

    pub async fn migration_finished(&mut self) -> Result<()> {
        loop {
            match self.migration.as_str() {
                "completed" => return Ok(()),
                "failed" => return Err(Error::failed("QEMU could not load the machine state")),
                _ => self.receive().await?,
            };
        }
    }

    /// Returns once the guest is stopped by an I/O error. It is safe to cancel.
    pub async fn stopped_by_io_error(&mut self) -> Result<()> {
        loop {
            if self.may_have_stopped {
                if self.execute("query-status", json!({})).await?["status"] == "io-error" {
                    return Ok(());
                }
                self.may_have_stopped = false;
            }
            self.receive().await?;
        }
    }

    async fn receive(&mut self) -> Result<Value> {
        let line = self.lines.next_line().await.context("cannot reach QEMU")?;
        let line = line.ok_or_else(|| Error::unavailable("QEMU closed its control socket"))?;
        // The rest of a reply to an earlier orchestrator may come first.
        let message: Value = serde_json::from_str(&line).unwrap_or_default();
        match message["event"].as_str() {
            Some("MIGRATION") => {
                self.migration = message["data"]["status"].as_str().unwrap_or_default().into()
            }
            Some("STOP") => self.may_have_stopped = true,
            _ => {}
        }
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays QEMU. It answers each `query-status` with the next status, and then reports another stop.
    async fn play(stream: UnixStream, statuses: &[&str]) {
        let mut lines = BufReader::new(stream).lines();
        let mut statuses = statuses.iter();
        let mut output =
            json!({ "QMP": { "version": { "qemu": { "major": 7, "minor": 2, "micro": 0 } } } }).to_string();
        loop {
            lines.get_mut().write_all(format!("{output}\n").as_bytes()).await.unwrap();
            let Ok(Some(request)) = lines.next_line().await else { return };
            let request: Value = serde_json::from_str(&request).unwrap();
            if request["execute"] != "query-status" {
                output = json!({ "id": request["id"], "return": {} }).to_string();
                continue;
            }
            let Some(status) = statuses.next() else { return };
            let reply = json!({ "id": request["id"], "return": { "status": status } });
            output = format!("{reply}\n{}", json!({ "event": "STOP" }));
        }
    }

    async fn sees_io_error(statuses: &'static [&'static str]) -> bool {
        let (ours, theirs) = UnixStream::pair().unwrap();
        tokio::spawn(play(theirs, statuses));
        Qmp::new(ours).await.unwrap().stopped_by_io_error().await.is_ok()
    }

    #[tokio::test]
    async fn a_stop_by_an_io_error_is_seen_also_from_before_the_connection_and_a_pause_is_not() {
        assert!(sees_io_error(&["io-error"]).await);
        assert!(sees_io_error(&["running", "paused", "io-error"]).await);
        assert!(!sees_io_error(&["running", "paused"]).await);
    }
}
