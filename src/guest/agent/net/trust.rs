//! Makes programs in the guest trust the host's certificate authority.
//!
//! The certificate goes into the system's bundles, which is what counts under `sudo`, and into the
//! directories from which those bundles are rebuilt. Programs with roots of their own are told by variables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::user::Image;
use crate::{Doing, system_file};

/// The certificate alone. It is in memory, so a full disk does not keep it from being written.
const CERTIFICATE: &str = "/run/torpor/authority.pem";
/// Where distributions keep their bundles: Debian and Alpine, RHEL, SUSE, and others. If an image has none,
/// the first is created.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// Debian's and Alpine's place for a local root. It is always written, since `ca-certificates` may be
/// installed later, and after a reboot it tells which certificate the bundles were given.
const ANCHOR: &str = "/usr/local/share/ca-certificates/torpor.crt";
/// The same for RHEL, SUSE and Arch. Each is written if its directory exists.
const OTHER_ANCHORS: [&str; 3] = [
    "/etc/pki/ca-trust/source/anchors/torpor.crt",
    "/etc/pki/trust/anchors/torpor.crt",
    "/etc/ca-certificates/trust-source/anchors/torpor.crt",
];
/// The bundle that Debian's OpenSSL reads by default. Before Debian 12 it is absent.
const OPENSSL_BUNDLE: &str = "/usr/lib/ssl/cert.pem";
/// These replace a program's own roots, so they name the whole bundle.
const BUNDLE_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"];
/// Node adds this file to its own roots.
const NODE_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";
const MAX_BUNDLE_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct Trust {
    /// The certificate that was last installed without a failure.
    installed: Option<String>,
    /// Whether the system's bundle holds more than that certificate.
    has_other_roots: bool,
    /// Each variable with the file that it names. Those that the image sets are left out.
    variables: Vec<(&'static str, &'static str)>,
}

impl Trust {
    /// Installs `certificate` in place of the one before it. After a failure, as much as possible is
    /// installed and the next call tries again.
    pub fn install(&mut self, certificate: String, image: &Image) -> io::Result<()> {
        if self.installed.as_ref() == Some(&certificate) {
            if !self.has_other_roots {
                self.choose_variables(&certificate, image);
            }
            return Ok(());
        }
        self.installed = None;
        let outcome = write_files(&certificate);
        self.choose_variables(&certificate, image);
        outcome.doing("cannot install the host's certificate authority")?;
        self.installed = Some(certificate);
        Ok(())
    }

    /// A bundle with no other roots must not replace a program's own, or that would trust no public server.
    fn choose_variables(&mut self, certificate: &str, image: &Image) {
        let holds_more =
            |path: &&str| fs::metadata(path).is_ok_and(|file| file.len() > certificate.len() as u64);
        let bundle = BUNDLES.into_iter().find(is_file).filter(holds_more);
        self.has_other_roots = bundle.is_some();
        self.variables = vec![(NODE_VARIABLE, CERTIFICATE)];
        if let Some(bundle) = bundle {
            self.variables.extend(BUNDLE_VARIABLES.map(|name| (name, bundle)));
        }
        let image_names = Vec::from_iter(image.env.iter().filter_map(|pair| Some(pair.split_once('=')?.0)));
        self.variables.retain(|(name, _)| !image_names.contains(name));
    }

    /// Adds the variables that `env` does not set itself.
    pub fn add_variables(&self, env: &mut BTreeMap<String, String>) {
        for (name, file) in &self.variables {
            env.entry(String::from(*name)).or_insert_with(|| String::from(*file));
        }
    }
}

fn is_file(path: &&str) -> bool {
    Path::new(path).is_file()
}

fn write_files(certificate: &str) -> io::Result<()> {
    let earlier = [CERTIFICATE, ANCHOR].map(|path| read(Path::new(path)).unwrap_or_default());
    let mut outcome = system_file::write(CERTIFICATE, certificate);
    let bundles = existing_bundles();
    if bundles.is_empty() {
        outcome = outcome.and(system_file::write(BUNDLES[0], certificate));
    }
    for bundle in bundles {
        let written = read(&bundle)
            .and_then(|roots| system_file::write(&bundle, &with_certificate(roots, certificate, &earlier)));
        outcome = outcome.and(written);
    }
    for anchor in OTHER_ANCHORS {
        if Path::new(anchor).parent().is_some_and(Path::is_dir) {
            outcome = outcome.and(system_file::write(anchor, certificate));
        }
    }
    // This does nothing if the link exists, or its directory does not.
    let _ = std::os::unix::fs::symlink(BUNDLES[0], OPENSSL_BUNDLE);
    // The anchor comes last, so that it names the earlier certificate for as long as a bundle may hold that.
    outcome?;
    system_file::write(ANCHOR, certificate)
}

/// The files behind `BUNDLES`, several of which are often links to one.
fn existing_bundles() -> Vec<PathBuf> {
    let mut files = Vec::from_iter(BUNDLES.into_iter().filter(is_file).flat_map(fs::canonicalize));
    files.sort();
    files.dedup();
    files
}

fn read(path: &Path) -> io::Result<String> {
    let read = || {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() || metadata.len() > MAX_BUNDLE_BYTES {
            return Err(io::Error::other("it is not a file of at most 8 MiB"));
        }
        fs::read_to_string(path)
    };
    read().doing(format_args!("cannot read {}", path.display()))
}

/// A bundle's text with `certificate`, and without the `earlier` ones.
fn with_certificate(mut roots: String, certificate: &str, earlier: &[String]) -> String {
    let certificate = certificate.trim();
    for old in earlier.iter().map(|old| old.trim()) {
        if !old.is_empty() && old != certificate {
            roots = roots.replace(&format!("{old}\n"), "");
        }
    }
    if !roots.contains(certificate) {
        if !roots.is_empty() && !roots.ends_with('\n') {
            roots.push('\n');
        }
        roots.push_str(certificate);
        roots.push('\n');
    }
    roots
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_holds_the_latest_authority_once_and_keeps_its_other_roots() {
        let first = with_certificate("public".into(), "first\n", &[String::new()]);
        assert_eq!(first, "public\nfirst\n");
        assert_eq!(with_certificate(first.clone(), "first\n", &["first\n".into()]), first);
        let second = with_certificate(first + "company\n", "second\n", &["first\n".into()]);
        assert_eq!(second, "public\ncompany\nsecond\n");
    }
}
