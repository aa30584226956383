//! The initramfs: the agent as `/init`, and the modules. It is not compressed, since an emulated
//! guest would spend longer unpacking it than reading it.

use std::path::{Path, PathBuf};

use super::elf;
use crate::host::files;
use crate::model::units::GIB;
use crate::model::{Context, Error, Result};

const AGENT: &str = "torpor-guest";
const REINSTALL: &str = "build or install Torpor again, with the C library's static archive (libc.a) present";

/// Finds the agent beside this program or, for a unit test, one directory up.
pub fn find_agent() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find this program")?;
    let mut candidates = program.ancestors().skip(1).take(2).map(|directory| directory.join(AGENT));
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        Error::not_found(format!("{AGENT} is not beside {}", program.display()))
            .hint(format!("keep torpor and {AGENT} in one directory"))
    })
}

pub fn read_agent(path: &Path) -> Result<Vec<u8>> {
    let agent = files::read_limited(path, GIB)?;
    elf::check_static(&agent)
        .map_err(|error| error.context(format!("cannot use {}", path.display())).hint(REINSTALL))?;
    Ok(agent)
}

pub fn build(agent: &[u8], modules: Vec<u8>) -> Vec<u8> {
    let mut archive = Cpio(modules);
    archive.directory("dev");
    archive.entry("dev/console", 0o020_600, (5, 1), &[]);
    archive.file("init", 0o755, agent);
    archive.entry("TRAILER!!!", 0, (0, 0), &[]);
    archive.0
}

/// An archive in the `newc` format.
#[derive(Default)]
pub struct Cpio(Vec<u8>);

impl Cpio {
    pub fn directory(&mut self, path: &str) {
        self.entry(path, 0o040_755, (0, 0), &[]);
    }

    pub fn file(&mut self, path: &str, permissions: usize, contents: &[u8]) {
        self.entry(path, 0o100_000 | permissions, (0, 0), contents);
    }

    /// The entries so far, for `build` to add to.
    pub fn into_part(self) -> Vec<u8> {
        self.0
    }

    fn entry(&mut self, path: &str, mode: usize, (major, minor): (usize, usize), contents: &[u8]) {
        let inode = self.0.len() / 4 + 1;
        let fields = [inode, mode, 0, 0, 1, 0, contents.len(), 0, 0, major, minor, path.len() + 1, 0];
        let header = format!("070701{}{path}\0", fields.map(|field| format!("{field:08x}")).concat());
        for part in [header.as_bytes(), contents] {
            self.0.extend_from_slice(part);
            self.0.resize(self.0.len().next_multiple_of(4), 0);
        }
    }
}
