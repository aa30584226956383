//! Makes an image from the files of a VM, leaving out what belongs to that one VM or to its host.
//!
//! Credentials are on a tmpfs, and so never reach this far. All else that the agent writes is undone here,
//! and the agent writes it afresh in each guest of the new image.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Read;

use super::{ImportRequest, Job, Rootfs, layer};
use crate::host::files;
use crate::host::settings::Settings;
use crate::image::Progress;
use crate::image::library::Library;
use crate::model::units::MIB;
use crate::model::{AGENT_PATH, ImageInfo, Name, Result};

/// These say which machine a guest is, or where its host's resolver is.
const IDENTITY: [&str; 7] = [
    "/.torpor",
    "/etc/hostname",
    "/etc/machine-id",
    "/etc/resolv.conf",
    "/var/lib/dbus/machine-id",
    "/var/lib/systemd/credential.secret",
    "/var/lib/systemd/random-seed",
];
/// The end of the line that the agent adds to `/etc/hosts`.
const HOSTS_MARK: &str = "# torpor";
/// The agent makes these where they are missing. Each has some text that tells the agent's own file from one
/// that a user has emptied or rewritten, which stays.
const DROP_INS: [(&str, &str); 4] = [
    ("/etc/profile.d/00-torpor.sh", "/run/torpor/"),
    ("/etc/sudoers.d/torpor", "/run/torpor/"),
    ("/etc/ssh/sshd_config.d/torpor.conf", "/run/torpor/"),
    ("/etc/containers/containers.conf.d/00-torpor.conf", "http_proxy = false"),
];
/// The agent's copies of the host's certificate authority, and the bundles that it adds that to.
const ANCHORS: [&str; 4] = [
    "/usr/local/share/ca-certificates/torpor.crt",
    "/etc/pki/ca-trust/source/anchors/torpor.crt",
    "/etc/pki/trust/anchors/torpor.crt",
    "/etc/ca-certificates/trust-source/anchors/torpor.crt",
];
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The link to the first anchor that `update-ca-certificates` makes, and then links to in turn.
const ANCHOR_LINK: &str = "torpor.pem";
/// The agent edits no larger file either.
const LARGEST_EDITED: u64 = 8 * MIB;

pub struct Commit {
    pub name: Name,
    /// The only namespace that may use the image. Without one, it is shared.
    pub owner: Option<Name>,
    pub replace: bool,
    /// The limit on the size of the archive.
    pub max_bytes: u64,
    /// What `image ls` gives as the image's source.
    pub source: String,
    /// The VM's variables, which are laid over those of its image.
    pub env: BTreeMap<String, String>,
    /// The certificate of the host's authority.
    pub authority: Option<String>,
}

/// `archive` is the VM's root filesystem as a tar stream. A failure leaves nothing.
pub fn commit(
    settings: &Settings,
    commit: Commit,
    archive: &mut dyn Read,
    progress: Progress,
) -> Result<ImageInfo> {
    let Commit { name, owner, replace, max_bytes, source, env, authority } = commit;
    let library = Library::new(settings, owner.as_ref());
    files::create_private_dir(&library.directory)?;
    let request = &ImportRequest { name, source: Default::default(), tag: None, replace, max_bytes };
    let job =
        Job { request, directory: &library.directory, progress, warn: &|_| {}, last_report: Cell::new(None) };
    let mut rootfs = Rootfs::new(&job)?;
    layer::apply(&mut rootfs, archive, "reading its files", layer::Origin::Guest)?;

    let mut config = rootfs.own_config()?;
    config.env.retain(|pair| pair.split_once('=').is_none_or(|(name, _)| !env.contains_key(name)));
    config.env.extend(env.iter().map(|(name, value)| format!("{name}={value}")));
    remove_identity(&mut rootfs)?;
    remove_authority(&mut rootfs, authority)?;
    rootfs.publish(Some(config), &library, source)
}

fn remove_identity(rootfs: &mut Rootfs) -> Result<()> {
    for path in IDENTITY {
        remove(rootfs, path);
    }
    rootfs.tree.remove_from(b"/etc/ssh", |name| name.starts_with(b"ssh_host_"));
    rootfs.tree.remove_links_to(&[AGENT_PATH]);
    for (path, mark) in DROP_INS {
        if read_text(rootfs, path)?.is_some_and(|text| text.contains(mark)) {
            remove(rootfs, path);
        }
    }
    edit(rootfs, "/etc/hosts", |hosts| {
        hosts.split_inclusive('\n').filter(|line| !line.trim_end().ends_with(HOSTS_MARK)).collect()
    })
}

/// The guest may still hold the authority of a host that it was adopted from, which its anchors then name.
fn remove_authority(rootfs: &mut Rootfs, present: Option<String>) -> Result<()> {
    let mut certificates = Vec::from_iter(present);
    for anchor in ANCHORS {
        certificates.extend(read_text(rootfs, anchor)?);
        remove(rootfs, anchor);
    }
    certificates.retain(|certificate| !certificate.trim().is_empty());
    rootfs.tree.remove_links_to(&[ANCHORS[0], ANCHOR_LINK]);
    for bundle in BUNDLES {
        edit(rootfs, bundle, |roots| {
            let without =
                |roots: String, certificate: &String| roots.replace(&format!("{}\n", certificate.trim()), "");
            certificates.iter().fold(roots.to_owned(), without)
        })?;
    }
    Ok(())
}

fn remove(rootfs: &mut Rootfs, path: &str) {
    let (directory, name) = path.rsplit_once('/').unwrap_or_default();
    rootfs.tree.remove_from(directory.as_bytes(), |other| other == name.as_bytes());
}

/// Nothing for a file that is absent, too large or not text.
fn read_text(rootfs: &Rootfs, path: &str) -> Result<Option<String>> {
    let Some(contents) =
        rootfs.tree.file(path.as_bytes()).filter(|contents| contents.length <= LARGEST_EDITED)
    else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    rootfs.spool.reader(contents).read_to_end(&mut bytes)?;
    Ok(String::from_utf8(bytes).ok())
}

/// A file that the change leaves empty was all the agent's, and is removed.
fn edit(rootfs: &mut Rootfs, path: &str, change: impl FnOnce(&str) -> String) -> Result<()> {
    let Some(before) = read_text(rootfs, path)? else { return Ok(()) };
    let after = change(&before);
    if after != before {
        let contents = rootfs.spool.add(after.as_bytes())?;
        rootfs.tree.set_contents(path.as_bytes(), contents);
        if after.is_empty() {
            remove(rootfs, path);
        }
    }
    Ok(())
}
