//! Keeps the stdin or file content of each action in a file of its own, for as long as the action can run.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::gate::subject::Input;
use crate::host::files;
use crate::model::{ActionId, Context, Error, Result};

pub struct Inputs {
    directory: PathBuf,
}

impl Inputs {
    pub fn new(home: &Path) -> Self {
        Self { directory: home.join("inputs") }
    }

    /// Stores an action's input. This call blocks.
    pub fn put(&self, id: &ActionId, bytes: &[u8]) -> Result<()> {
        files::create_private_dir(&self.directory)?;
        files::write_atomically(&self.directory.join(id.as_str()), bytes).context("cannot store its input")
    }

    /// Fails unless these are the bytes that were rated and approved.
    pub fn read(&self, id: &ActionId, input: Option<Input>) -> Result<Option<Bytes>> {
        let Some(input) = input else { return Ok(None) };
        tokio::task::block_in_place(|| {
            let path = self.directory.join(id.as_str());
            let bytes = files::read_limited(&path, input.size).context("cannot read its input")?;
            if Input::of(&bytes) != input {
                return Err(Error::damaged("its stored input is not what was given"));
            }
            Ok(Some(bytes.into()))
        })
    }

    pub fn discard(&self, id: &ActionId) {
        files::discard(&self.directory.join(id.as_str()));
    }

    /// Removes what a crash left behind.
    pub fn discard_all_but(&self, is_needed: impl Fn(&ActionId) -> bool) {
        for (name, path) in files::entries(&self.directory) {
            if !ActionId::parse(&name).is_some_and(|id| is_needed(&id)) {
                files::discard(&path);
            }
        }
    }
}
