//! The verb `audit`: exports the audit log, and drops its oldest entries once they are safe elsewhere.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;

use super::{Invocation, Verb, output};
use crate::api::Client;
use crate::host::files;
use crate::model::{AuditPosition, Context, Error, Result, text};

/// Export the audit log as JSON lines; verify checks its chain
#[derive(Args)]
#[command(after_help = "Examples:
  torpor audit > audit.jsonl
  torpor audit --after 1200 | jq 'select(.event == \"approved\")'
  torpor audit --through 50000 --move-to audit-2026.jsonl --yes")]
pub struct Audit {
    /// Start after the entry with this number
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    after: u64,
    /// End with the entry that has this number
    #[arg(long, value_name = "SEQ")]
    through: Option<u64>,
    /// Write the entries to this new file, and then delete them from the log
    #[arg(long, value_name = "FILE", conflicts_with = "after")]
    move_to: Option<PathBuf>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl Verb for Audit {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let Some(path) = &self.move_to else {
            let print = |line: &[u8]| output::write_guest_text(io::stdout(), &String::from_utf8_lossy(line));
            self.export(&client, print).await?;
            return Ok(ExitCode::SUCCESS);
        };
        let shown_path = text::escape(&path.to_string_lossy()).into_owned();
        if !self.yes {
            let which = self.through.map_or("All entries".into(), |seq| format!("The entries up to {seq}"));
            output::confirm(
                &format!("{which} will then be in {shown_path} only."),
                "drop them from the audit log",
            )?;
        }
        let saved = self.save(&client, path).await.map_err(|error| error.safe("the log is whole"))?;
        client.drop_audit_entries(&saved).await?;
        call.report(&saved, |saved| format!("moved the entries up to {} to {shown_path}", saved.seq))
    }
}

impl Audit {
    /// Hands over the chosen lines one by one, and returns the last of them.
    async fn export(
        &self,
        client: &Client,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Option<AuditPosition>> {
        let mut line = Vec::new();
        let mut last = None;
        let mut is_done = false;
        let split = |piece: &[u8]| {
            for part in piece.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(part);
                if !line.ends_with(b"\n") {
                    continue;
                }
                // A line that was tampered with is exported as it is.
                let position = serde_json::from_slice::<AuditPosition>(&line).ok();
                is_done |= position
                    .as_ref()
                    .zip(self.through)
                    .is_some_and(|(position, through)| position.seq > through);
                if !is_done {
                    take(&line)?;
                    last = position;
                }
                line.clear();
            }
            Ok(())
        };
        client.audit(self.after, split).await?;
        Ok(last)
    }

    /// The file is durable when this returns. An earlier export is never overwritten.
    async fn save(&self, client: &Client, path: &Path) -> Result<AuditPosition> {
        let doing = format!("cannot write {}", path.display());
        let mut file = BufWriter::new(File::create_new(path).context(&doing)?);
        let last = self.export(client, |line| file.write_all(line).context(&doing)).await;
        let saved = last.and_then(|last| {
            file.flush().and_then(|()| file.get_ref().sync_all()).context(&doing)?;
            files::sync(std::path::absolute(path)?.parent().unwrap_or(Path::new("/")))?;
            last.ok_or_else(|| Error::not_found("the audit log has no such entries"))
        });
        saved.inspect_err(|_| files::discard(path))
    }
}
