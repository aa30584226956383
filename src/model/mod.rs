//! Plain types that every layer shares. Nothing here does I/O or reads a clock.
//!
//! What derives `Serialize` is part of the API or of a stored format: add fields, never rename them.

mod access;
mod action;
mod archive;
mod audit;
pub mod auto_idle;
mod backend;
mod command;
pub mod config;
mod connection;
mod context;
mod credential;
mod disk;
mod egress;
mod error;
mod event;
mod evidence;
mod file;
pub mod filter;
mod health;
mod history;
mod http;
mod id;
pub mod idle;
mod image;
pub mod lifecycle;
mod main_command;
pub mod memory;
mod mount;
#[cfg(test)]
pub mod mutation;
mod name;
mod network;
mod race;
pub mod replay;
mod restore;
pub mod retention;
mod runner;
mod schemas;
mod service;
mod snapshot;
mod ssh;
pub mod standby;
pub mod text;
mod time;
pub mod trace;
pub mod trouble;
pub mod units;
mod usage;
mod vm;
pub mod vm_filter;
mod webhook;
mod workload;

pub use access::*;
pub use action::*;
pub use archive::*;
pub use audit::*;
pub use backend::*;
pub use command::*;
pub use connection::*;
pub use context::*;
pub use credential::*;
pub use disk::*;
pub use egress::*;
pub use error::*;
pub use event::*;
pub use evidence::*;
pub use file::*;
pub use health::*;
pub use history::*;
pub use http::*;
pub use id::*;
pub use image::*;
pub use main_command::*;
pub use mount::*;
pub use name::*;
pub use network::*;
pub use race::*;
pub use restore::*;
pub use runner::*;
pub use service::*;
pub use snapshot::*;
pub use ssh::*;
pub use time::*;
pub use usage::*;
pub use vm::*;
pub use webhook::*;
pub use workload::*;

/// Declares a fieldless enum whose JSON, `Display` and `FromStr` forms are the same words.
macro_rules! word_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[derive(schemars::JsonSchema)]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] $variant),+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::Error;

            fn from_str(word: &str) -> $crate::model::Result<Self> {
                let found = Self::ALL.iter().find(|variant| variant.as_str().eq_ignore_ascii_case(word.trim()));
                found.copied().ok_or_else(|| {
                    let words = [$($word),+].join(", ");
                    $crate::model::Error::invalid(format!("{} is not one of {words}", $crate::model::text::quote(word)))
                })
            }
        }
    };
}
pub(crate) use word_enum;

/// Property tests take the same cases on every run.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
