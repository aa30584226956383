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
}

impl Qmp {
    pub async fn new(stream: UnixStream) -> Result<Self> {
        let last_id = u64::from(u32::from_le_bytes(crate::host::random()));
        let mut qmp = Self {
            lines: BufReader::new(stream).lines(),
            version: String::new(),
            last_id,
            migration: String::new(),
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

    async fn receive(&mut self) -> Result<Value> {
        let line = self.lines.next_line().await.context("cannot reach QEMU")?;
        let line = line.ok_or_else(|| Error::unavailable("QEMU closed its control socket"))?;
        // The rest of a reply to an earlier orchestrator may come first.
        let message: Value = serde_json::from_str(&line).unwrap_or_default();
        if message["event"] == "MIGRATION" {
            self.migration = message["data"]["status"].as_str().unwrap_or_default().into();
        }
        Ok(message)
    }
}
