//! Opens the sockets that the API is served on: the home's own, and one for other users.

use std::fs::Permissions;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use tokio::net::UnixListener;

use crate::api::access::group_id;
use crate::host::files;
use crate::host::socket::{self, ShortPath};
use crate::model::{AccessConfig, Context, Error, Result};

/// Takes the place of whatever is at `path`.
pub fn listen(path: &Path) -> Result<UnixListener> {
    files::remove(path)?;
    UnixListener::bind(ShortPath::new(path)?.path())
        .with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn listen_shared(config: &AccessConfig) -> Result<Option<UnixListener>> {
    let Some(path) = &config.socket else { return Ok(None) };
    let listener = share(path, config.socket_group.as_deref()).await;
    listener.map(Some).with_context(|| format!("cannot use access.socket {}", path.display()))
}

async fn share(path: &Path, group: Option<&str>) -> Result<UnixListener> {
    let Some(directory) = path.parent().filter(|_| path.is_absolute()) else {
        return Err(Error::invalid("it is not an absolute path").hint("/run/torpor/torpor.sock"));
    };
    let group = group.map(group_id).transpose()?;
    if path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket()) {
        return Err(Error::conflict("something other than a socket is there").safe("it was not touched"));
    } else if socket::connect(path).await.is_ok() {
        return Err(Error::conflict("another program listens there").hint("a socket for each TORPOR_HOME"));
    } else if !directory.exists() {
        std::fs::create_dir_all(directory)?;
        std::fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    let listener = listen(path)?;
    std::os::unix::fs::lchown(path, None, group).context("cannot give it to its group")?;
    std::fs::set_permissions(path, Permissions::from_mode(0o660))?;
    Ok(listener)
}
