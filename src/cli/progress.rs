//! Shows that long work is under way, on stderr and only when that is a terminal.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::output;
use crate::model::text;

const TICK: Duration = Duration::from_millis(100);

/// Leaves nothing on the screen once it is dropped.
pub struct Progress(Option<ProgressBar>);

impl Progress {
    pub fn spinner(doing: &str) -> Self {
        Self::steps(doing, 1)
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
