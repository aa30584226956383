//! Lends the terminal to a shell in a guest, and takes it back.

use std::pin::pin;

use super::{Console, Leave, any};
use crate::host::{self, terminal};
use crate::model::{Result, VmId, VmRef};
use crate::tui::message::{Exit, Message};
use crate::tui::update::update;

const CTRL_C: u8 = 3;
/// What is kept of keys typed while the VM wakes. More waits in the terminal.
const MOST_TYPED_AHEAD: usize = 64 << 10;

impl Console {
    pub(super) async fn shell(&mut self, vm: VmId, name: &str) -> Result<(), Leave> {
        self.state.say(format!("opening a shell in {name}; Ctrl-c cancels"));
        self.draw()?;
        let outcome = self.attach(vm, name).await?;
        self.state.note = None;
        self.state.needs_frame = true;
        if let Err(error) = outcome {
            let error = error.context(format!("the shell in {name}"));
            update(&mut self.state, Message::Failed(error), host::now());
        }
        Ok(())
    }

    async fn attach(&mut self, vm: VmId, name: &str) -> Result<Result<()>, Leave> {
        let (client, vm, spec) = (self.link.client.clone(), VmRef::Id(vm), terminal::shell_spec());
        let mut starting = pin!(client.exec(&vm, &spec));
        let mut typed = self.decoder.take_rest();
        let command = loop {
            tokio::select! {
                () = any(&mut self.signals.endings) => return Err(Leave(Exit::HandOver)),
                command = &mut starting => break command,
                bytes = self.screen.read(), if typed.len() < MOST_TYPED_AHEAD => typed.extend(bytes?),
            }
            if typed.contains(&CTRL_C) {
                return Ok(Ok(()));
            }
        };
        let command = match command {
            Ok(command) => command,
            Err(error) => return Ok(Err(error)),
        };
        if !typed.is_empty() {
            // The channel is new, so it has room.
            let _ = command.stdin.try_send(typed.into());
        }

        self.screen.lend(&format!("Shell in {name}. To return, exit it, or type Enter ~ ."))?;
        let mut session = pin!(terminal::attach(command));
        let outcome = loop {
            tokio::select! {
                () = any(&mut self.signals.endings) => return Err(Leave(Exit::HandOver)),
                outcome = &mut session => break outcome,
                Some(message) = self.inbox.recv() => {
                    for effect in update(&mut self.state, message, host::now()) {
                        self.perform(effect)?;
                    }
                }
            }
        };
        self.screen.enter()?;
        Ok(outcome.map(drop))
    }
}
