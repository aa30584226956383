//! Shows that long work is under way, on stderr and only when that is a terminal.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::{Invocation, output};
use crate::model::{Change, Notice, VmRef, text};

const QUICK: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

/// Leaves nothing on the screen once it is dropped.
pub struct Progress(Option<ProgressBar>);

impl Progress {
    pub fn spinner(doing: &str) -> Self {
        Self::steps(doing, 1)
    }

    /// It draws nothing, and writes a line for each piece of news.
    pub fn silent() -> Self {
        Self(None)
    }

    pub fn steps(doing: &str, steps: usize) -> Self {
        Self(io::stderr().is_terminal().then(|| {
            let template = match steps {
                1 => "{spinner} {elapsed:>3} {wide_msg}",
                _ => "{spinner} {elapsed:>3} {bar:24} {pos}/{len} {wide_msg}",
            };
            let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_spinner());
            let bar = ProgressBar::new(steps as u64).with_style(style);
            let bar = bar.with_message(text::escape(doing).into_owned());
            bar.enable_steady_tick(TICK);
            bar
        }))
    }

    /// Replaces the words beside the spinner, and says whether there is one.
    pub fn show(&self, doing: &str) -> bool {
        self.0.as_ref().inspect(|bar| bar.set_message(text::escape(doing).into_owned())).is_some()
    }

    pub fn advance(&self) {
        if let Some(bar) = &self.0 {
            bar.inc(1);
        }
    }

    /// Passes on what the orchestrator says of these VMs during `work`. Quick work costs no extra request.
    pub async fn following<T>(&self, call: &Invocation, vms: &[VmRef], work: impl Future<Output = T>) -> T {
        let relay = async {
            tokio::time::sleep(QUICK).await;
            let client = crate::daemon::connect_existing(&call.settings).await?;
            let mut changes = client.changes().await.ok()?;
            loop {
                let Change::Progress(Notice { vm_id: Some(id), message }) = changes.next().await.ok()?.change
                else {
                    continue;
                };
                let name = client.vm(&id.clone().into()).await.map(|vm| VmRef::Name(vm.full_name()));
                if (vms.contains(&id.into()) || name.is_ok_and(|name| vms.contains(&name)))
                    && !self.show(&message)
                {
                    output::note(text::escape(&message));
                }
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            Some(never) = relay => never,
        }
    }

    /// Writes lines that stay, terminal or not. They must already be safe for one.
    pub fn note(&self, lines: &str) {
        match &self.0 {
            Some(bar) => bar.suspend(|| output::note(lines)),
            None => output::note(lines),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.0 {
            bar.finish_and_clear();
        }
    }
}

pub async fn during<T>(doing: &str, work: impl Future<Output = T>) -> T {
    let _spinner = Progress::spinner(doing);
    work.await
}
