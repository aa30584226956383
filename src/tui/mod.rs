//! The console.
//!
//! `update` turns a `State` and a `Message` into effects, and `view` turns the state into cells.
//! Neither does I/O or reads a clock: `runtime` does both, around them.

mod command;
mod data;
mod demo;
mod dialog;
mod keymap;
mod list;
mod message;
mod paint;
mod recall;
mod requests;
mod review;
mod runtime;
mod state;
mod stats;
mod tables;
#[cfg(test)]
mod tests;
mod theme;
mod update;
mod view;
mod zoom;

pub use demo::Pace;
pub use runtime::{run, run_demo};

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Refuse every key that would change the fleet.
    pub read_only: bool,
    /// A built-in theme's name, or a theme file's path. It overrides the configuration.
    pub theme: Option<String>,
}
