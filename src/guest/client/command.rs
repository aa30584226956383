//! Commands in the guest: starting, listing and attaching, and the task that feeds their channels.

use std::future::{pending, poll_fn};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::sync::mpsc;

use super::stream::Stream;
use super::{CommandInfo, Guest, Inner, expect_done, unexpected};
use crate::guest::wire::{self, CANNOT_RUN, Reply, Request};
use crate::model::{
    AGENT_PATH, Command, CommandSpec, Control, Error, Output, Result, text, unusable_variable,
};

const CHANNEL_CAPACITY: usize = 4;
/// How much of the end of an internal command's output is kept for error messages.
const TAIL_BYTES: usize = 400;
const LONGEST_USER: usize = 128;
const SYNC_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Copy, Default)]
pub struct SpawnOptions {
    /// Marks an approved action. It is killed in a fork or a rollback, and its connections are labelled.
    pub gated: bool,
    /// The command needs nobody attached: it has no stdin, is never hung up, and stays listed after it ends.
    pub detached: bool,
    /// Marks the VM's own process, which is detached, never slowed by a reader, and copied to the console.
    pub main: bool,
}

impl Guest {
    pub async fn spawn(&self, spec: &CommandSpec, options: SpawnOptions) -> Result<Command> {
        check_spec(spec)?;
        self.check_user(spec).await?;
        self.start(Request::Spawn(wire::Spawn {
            gated: options.gated,
            detached: options.detached || options.main,
            main: options.main,
            ..spawn_of(spec.clone())
        }))
        .await
    }

    /// Starts an approved action. It has no stdin, stays listed as `listed` after it ends, and has its
    /// connections labelled. It is killed in a fork or a rollback.
    pub async fn spawn_gated(&self, spec: &CommandSpec, listed: Vec<String>) -> Result<Command> {
        check_spec(spec)?;
        self.check_user(spec).await?;
        let spawn = wire::Spawn { pty: None, listed: Some(listed), ..spawn_of(spec.clone()) };
        self.start(Request::Spawn(wire::Spawn { gated: true, detached: true, ..spawn })).await
    }

    /// Checks that the guest knows the command's user. The command itself could only report that with an
    /// exit status, which a program can give too, and which nobody reads if it is detached.
    pub(super) async fn check_user(&self, spec: &CommandSpec) -> Result<()> {
        let Some(user) = &spec.user else { return Ok(()) };
        if !self.has_capability(wire::RUNS_AS_USER) {
            return Err(Error::conflict("this guest's agent is too old to run a command as another user")
                .hint("torpor reboot, which starts its files under the current agent"));
        }
        let become_user = wire::Spawn { user: Some(user.clone()), ..wire::Spawn::default() };
        match self.run_errand(become_user, self.0.request_timeout).await? {
            (0, _) => Ok(()),
            (CANNOT_RUN, said) => Err(Error::invalid(said.trim_start_matches("torpor-guest: "))
                .safe("nothing was run")
                .hint("a name that the guest has, or a number, as in --user 1000:1000")),
            (status, _) => Err(Error::failed(format!("looking up the user ended with status {status}"))),
        }
    }

    /// Replays the output that the agent kept, then follows the command to its end.
    pub async fn attach(&self, id: u64) -> Result<Command> {
        self.start(Request::Attach { command: id }).await
    }

    pub async fn control(&self, id: u64, control: Control) -> Result<()> {
        expect_done(self.ask(&control_request(id, control)).await?)
    }

    /// Running commands, and ended ones that were detached or whose status nobody collected.
    pub async fn commands(&self) -> Result<Vec<CommandInfo>> {
        match self.ask(&Request::Commands).await? {
            Reply::Commands(commands) => Ok(commands),
            _ => Err(unexpected()),
        }
    }

    /// Flushes the guest's filesystems to its disk.
    pub async fn sync(&self) -> Result<()> {
        let spawn = wire::Spawn { argv: vec![AGENT_PATH.into(), "sync".into()], ..wire::Spawn::default() };
        match self.run_errand(spawn, SYNC_TIMEOUT).await? {
            (0, _) => Ok(()),
            (status, tail) => {
                Err(Error::failed(format!("sync ended with status {status} in the guest: {tail}")))
            }
        }
    }

    /// Runs a command of Torpor's own to its end, and returns its status and the tail of its output.
    pub(super) async fn run_errand(&self, spawn: wire::Spawn, timeout: Duration) -> Result<(i32, String)> {
        let timeout_ms = Some(timeout.as_millis() as u64);
        let spawn = wire::Spawn { internal: true, timeout_ms, cwd: Some("/".into()), ..spawn };
        let mut command = self.start(Request::Spawn(spawn)).await?;
        let mut tail = Vec::new();
        let collect = async {
            loop {
                match command.output.recv().await {
                    Some(Output::Stdout(bytes) | Output::Stderr(bytes)) => {
                        tail.extend_from_slice(&bytes);
                        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                    }
                    Some(Output::Exit(status)) => return Ok(status),
                    Some(Output::Lost(reason)) => return Err(reason),
                    None => return Err(super::hung_up()),
                }
            }
        };
        let status = self.with_timeout(timeout.saturating_add(self.0.request_timeout), collect).await??;
        Ok((status, text::escape(String::from_utf8_lossy(&tail).trim()).into_owned()))
    }

    pub(super) async fn start(&self, request: Request) -> Result<Command> {
        let (stream, Reply::Started(id)) = self.open(&request).await? else { return Err(unexpected()) };
        let (stdin, input) = mpsc::channel(CHANNEL_CAPACITY);
        let (control, mut controls) = mpsc::channel(CHANNEL_CAPACITY);
        let (outputs, output) = mpsc::channel(CHANNEL_CAPACITY);
        let guest = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            let last = tokio::select! {
                biased;
                never = forward_input(&stream, input) => never,
                never = forward_controls(guest, id, &mut controls) => never,
                last = forward_output(&stream, id, &outputs) => last,
            };
            // A signal sent just before detaching still counts.
            while let Ok(control) = controls.try_recv() {
                let payload = wire::json(&control_request(id, control));
                let _ = stream.shared.with(|session| session.request(&payload, false));
            }
            drop(stream);
            if let Some(last) = last {
                let _ = outputs.send(last).await;
            }
        });
        Ok(Command { id, stdin, control, output })
    }
}

/// The request that runs `spec` as an ordinary command.
pub(super) fn spawn_of(spec: CommandSpec) -> wire::Spawn {
    let CommandSpec { argv, env, cwd, user, pty, timeout_ms, .. } = spec;
    let pty = pty.map(|size| (size.rows, size.columns));
    wire::Spawn { argv, env, cwd, user, pty, timeout_ms, ..wire::Spawn::default() }
}

pub(super) fn check_spec(spec: &CommandSpec) -> Result<()> {
    if spec.argv.first().is_none_or(String::is_empty) {
        return Err(Error::invalid("the command is empty"));
    }
    if spec.argv.iter().chain(&spec.cwd).any(|word| word.contains('\0')) {
        return Err(Error::invalid("a command and its directory cannot hold a NUL character"));
    }
    if let Some(user) = &spec.user {
        let has_two_parts_at_most = user.split(':').count() <= 2 && !user.split(':').any(str::is_empty);
        if !has_two_parts_at_most || user.len() > LONGEST_USER || user.contains(char::is_control) {
            return Err(Error::invalid(format!("{} is not a user", text::quote(user)))
                .hint("USER or USER:GROUP, each a name or a number"));
        }
    }
    check_env(&spec.env)
}

pub(super) fn check_env(env: &std::collections::BTreeMap<String, String>) -> Result<()> {
    match unusable_variable(env) {
        Some(name) => Err(Error::invalid(format!(
            "cannot set the variable {}: it needs a name without \"=\", and cannot hold a NUL character",
            text::quote(name)
        ))),
        None => Ok(()),
    }
}

fn control_request(command: u64, control: Control) -> Request {
    match control {
        Control::Signal(signal) => Request::Signal { command, signal },
        Control::Resize(size) => Request::Resize { command, rows: size.rows, columns: size.columns },
    }
}

/// Like `forward_controls`, this never finishes, because only the end of the output ends a command's task.
async fn forward_input<Never>(stream: &Stream, mut input: mpsc::Receiver<Bytes>) -> Never {
    'input: while let Some(mut bytes) = input.recv().await {
        while !bytes.is_empty() {
            match poll_fn(|context| stream.poll_send(context, &bytes)).await {
                Ok(count) => bytes.advance(count),
                Err(_) => break 'input,
            }
        }
    }
    drop(input);
    stream.send_eof();
    pending().await
}

async fn forward_controls<Never>(
    guest: Weak<Inner>,
    id: u64,
    controls: &mut mpsc::Receiver<Control>,
) -> Never {
    while let Some(control) = controls.recv().await {
        let Some(inner) = guest.upgrade() else { break };
        let payload = wire::json(&control_request(id, control));
        let asked = inner.shared.with(|session| session.request(&payload, false));
        // A command must not keep its guest's session open.
        drop(inner);
        if let Ok((_, answer)) = asked {
            let _ = answer.await;
        }
    }
    pending().await
}

/// Passes output on. Returns the item that ends it, or `None` if the reader has gone.
async fn forward_output(stream: &Stream, id: u64, outputs: &mpsc::Sender<Output>) -> Option<Output> {
    loop {
        let output = tokio::select! {
            output = stream.next_output() => output,
            () = outputs.closed() => return None,
        };
        match output {
            Output::Stdout(_) | Output::Stderr(_) => outputs.send(output).await.ok()?,
            Output::Exit(_) => return Some(output),
            Output::Lost(reason) => {
                return Some(Output::Lost(reason.context(format!("detached from command {id}"))));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_agent_that_would_ignore_the_user_is_sent_no_command() {
        let spec =
            CommandSpec { argv: vec!["id".into()], user: Some("app".into()), ..CommandSpec::default() };
        let refusal = Guest::absent().spawn(&spec, SpawnOptions::default()).await.unwrap_err();
        assert!(
            refusal.message.contains("too old") && refusal.report().contains("torpor reboot"),
            "{refusal}"
        );
    }
}
