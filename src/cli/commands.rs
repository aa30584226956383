//! Verbs for what already runs in a guest: `commands`, `attach`, and `logs --follow`.

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Args;

use super::table::table;
use super::{Invocation, Verb, exec, output};
use crate::host::terminal;
use crate::model::{CommandEntry, Control, Error, ErrorKind, Result, VmRef, text};

/// A line that is still open at this length is shown as it is.
const LONGEST_LINE: usize = 16 << 10;

/// List the commands in a VM, waking it if it sleeps
///
/// Besides those that run, it lists the latest that ended with nobody attached.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor commands coder")]
pub struct Commands {
    /// The VM to look in
    #[arg(value_name = "NAME")]
    vm: VmRef,
}

impl Verb for Commands {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let commands = call.connect().await?.commands(&self.vm).await?;
        let when_empty = format!("No command runs. Start one with: torpor exec {} --detach -- CMD", self.vm);
        call.list(&commands, &when_empty, |commands| {
            table(["ID", "STATE", "KIND", "AGE", "COMMAND"], commands.iter().map(row))
        })
    }
}

fn row(command: &CommandEntry) -> [String; 5] {
    let state = match command.exit_code {
        Some(status) => format!("exited {status}"),
        None if command.attached => "attached".into(),
        None => "running".into(),
    };
    let kinds = [(command.main, "main"), (command.gated, "action"), (command.pty, "terminal")];
    let kind = kinds.into_iter().find(|(applies, _)| *applies).map_or("exec", |(_, kind)| kind);
    let line = text::shorten(&text::shell_line(&command.argv), 200).into_owned();
    [command.id.to_string(), state, kind.into(), output::age(command.started_at), line]
}

/// Attach to a command in a VM, waking it if it sleeps
///
/// Its latest output is shown first. From then on it is as with exec: signals are passed on, and the exit
/// status is the command's.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor attach coder 7
  torpor attach coder 7 --no-signals    Ctrl-C leaves it running")]
pub struct Attach {
    /// The VM that it runs in
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Its id, from torpor commands
    id: u64,
    /// Pass on no signal, so that Ctrl-C only detaches
    #[arg(long)]
    no_signals: bool,
}

impl Verb for Attach {
    const PASSES_GUEST_STATUS: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let has_pty =
            client.commands(&self.vm).await?.iter().any(|command| command.id == self.id && command.pty);
        let command = client.attach(&self.vm, self.id).await?;
        if has_pty {
            let _ = command.control.try_send(Control::Resize(terminal::size()));
        }
        exec::follow(&client, &self.vm, command, has_pty, !self.no_signals).await
    }
}

/// Prints a VM's console as it grows, until the VM is removed.
pub async fn follow_logs(call: &Invocation, vm: &VmRef) -> Result<ExitCode> {
    let client = call.connect().await?;
    let id = client.vm(vm).await?.id.into();
    let mut log = client.follow_logs(&id).await?;
    let mut held = Vec::new();
    // Text is escaped and encoded by the line, so that no character is cut in two.
    let by_line = call.json || std::io::stdout().is_terminal();
    while let Some(piece) = log.next().await? {
        held.extend_from_slice(&piece);
        let whole = match held.iter().rposition(|&byte| byte == b'\n') {
            _ if !by_line => held.len(),
            Some(end) => end + 1,
            None if held.len() > LONGEST_LINE => held.len(),
            None => continue,
        };
        let ready: Vec<u8> = held.drain(..whole).collect();
        let shown = match String::from_utf8_lossy(&ready) {
            lines if call.json => {
                (output::escape_json(&serde_json::json!({ "log": lines }).to_string()) + "\n").into()
            }
            lines if by_line => output::escape_lines(&lines).into(),
            _ => ready,
        };
        if terminal::Stream::Stdout.write(shown.into()).await.is_err() {
            return Ok(ExitCode::SUCCESS);
        }
    }
    match client.vm(&id).await {
        Err(error) if error.kind != ErrorKind::NotFound => {
            Err(Error { hint: None, ..error }.hint(format!("torpor logs {vm} --follow")))
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}
