use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::select;
use tar::EntryType::{self, Char, Directory, Fifo, GNULongName, Link, Regular, Symlink, XHeader};
use tempfile::TempDir;

use super::{Staged, pack};
use crate::host::files;
use crate::model::Result;

/// A header with none of the checks that a tar writer makes.
fn header(kind: EntryType, name: &str, link: &str, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o6755);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

/// Each entry's text is a file's contents or a link's target.
fn tar_of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = Vec::new();
    for &(kind, name, text) in entries {
        let (link, contents) = if kind == Regular { ("", text) } else { (text, "") };
        tar.extend(header(kind, name, link, contents.len() as u64));
        tar.extend(contents.bytes());
        tar.resize(tar.len().next_multiple_of(512), 0);
    }
    tar.extend([0; 1024]);
    tar
}

fn copy(tar: &[u8], source: &str, destination: &Path) -> Result<Vec<PathBuf>> {
    Staged::receive(tar, source, destination)?.commit()
}

fn tree(root: &Path) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for (name, path) in files::entries(root) {
        if let Ok(target) = fs::read_link(&path) {
            found.insert(name, format!("-> {}", target.display()));
        } else if path.is_dir() {
            found
                .extend(tree(&path).into_iter().map(|(inner, content)| (format!("{name}/{inner}"), content)));
            found.insert(name, "directory".into());
        } else {
            found.insert(name, fs::read_to_string(path).unwrap());
        }
    }
    found
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

/// Holds `secret` and an empty directory `into`.
fn host() -> (TempDir, PathBuf) {
    let host = tempfile::tempdir().unwrap();
    let into = host.path().join("into");
    fs::create_dir(&into).unwrap();
    fs::write(host.path().join("secret"), "mine").unwrap();
    (host, into)
}

#[test]
fn a_tree_arrives_where_cp_would_put_it() {
    let (host, into) = host();
    let source = host.path().join("src");
    fs::create_dir_all(source.join("empty")).unwrap();
    fs::write(source.join("long".repeat(50)), "text").unwrap();
    fs::write(source.join("holes"), format!("{0}x{0}", "\0".repeat(200_000))).unwrap();
    symlink("../secret", source.join("link")).unwrap();
    for (from, to, lands) in [("src", "", "src"), ("src/", "new", "new"), ("src/.", "new", "new")] {
        let mut tar = Vec::new();
        pack(&host.path().join(from), &mut tar).unwrap();
        copy(&tar, from, &into.join(to)).unwrap();
        assert!(tree(&into.join(lands)) == tree(&source), "{from} to {to}");
    }
    assert_eq!(files::entries(&into).len(), 2);
}

#[test]
fn an_archive_that_reaches_outside_is_refused_and_leaves_nothing() {
    let (host, into) = host();
    let before = tree(host.path());
    let secret = host.path().join("secret");
    let secret = secret.to_str().unwrap();
    let attempts: [&[_]; 9] = [
        &[(Regular, "other", "x")],
        &[(Regular, secret, "x")],
        &[(Regular, "../secret", "x")],
        &[(Regular, "d/../../../secret", "x")],
        &[(Symlink, "d/up", "../../.."), (Regular, "d/up/secret", "x")],
        &[(Symlink, "d/file", secret), (Regular, "d/file", "x")],
        &[(Link, "d/file", secret)],
        &[(Link, "d/file", "d/../../../secret")],
        &[(Symlink, "d/up", "../../.."), (Link, "d/file", "d/up/secret")],
    ];
    for attempt in attempts {
        let tar = tar_of(&[&[(Directory, "d/", "")], attempt].concat());
        assert!(copy(&tar, "/d", &into).is_err(), "{attempt:?}");
        assert_eq!(tree(host.path()), before, "{attempt:?}");
    }
    assert!(copy(&tar_of(&[(Symlink, "d", "..")]), "/d", &into).is_err());
}

#[test]
fn a_link_from_one_copy_does_not_redirect_the_next() {
    let (host, into) = host();
    let top = (Directory, "d", "");
    copy(&tar_of(&[top, (Symlink, "d/up", "../.."), (Symlink, "d/f", "../../secret")]), "d", &into).unwrap();
    let through_directory = tar_of(&[top, (Directory, "d/up", ""), (Regular, "d/up/secret", "x")]);
    assert!(copy(&through_directory, "d", &into).is_err());
    copy(&tar_of(&[top, (Regular, "d/f", "x")]), "d", &into).unwrap();
    assert_eq!(tree(host.path())["secret"], "mine");
    assert_eq!(tree(&into)["d/f"], "x");
}

#[test]
fn devices_are_skipped_and_setuid_is_dropped() {
    let (_host, into) = host();
    let tar =
        tar_of(&[(Directory, "d", ""), (Char, "d/tty", ""), (Fifo, "d/pipe", ""), (Regular, "d/su", "x")]);
    assert_eq!(copy(&tar, "d", &into).unwrap(), ["d/tty", "d/pipe"].map(PathBuf::from));
    assert_eq!(tree(&into).into_keys().collect::<Vec<_>>(), ["d", "d/su"]);
    assert_eq!(mode(&into.join("d/su")) & 0o7100, 0o100);
}

#[test]
fn an_endless_name_is_refused_without_reading_it_all() {
    let (_host, into) = host();
    for kind in [GNULongName, XHeader] {
        let header = header(kind, "name", "", 1 << 32);
        let refused = Staged::receive(header.chain(io::repeat(b'a')), "d", &into).err().unwrap();
        assert!(refused.message.contains("too long"), "{refused}");
    }
}

#[test]
fn a_copy_cut_off_anywhere_leaves_the_old_file_whole() {
    let (host, _) = host();
    let before = tree(host.path());
    let secret = host.path().join("secret");
    fs::set_permissions(&secret, fs::Permissions::from_mode(0o600)).unwrap();
    let tar = tar_of(&[(Regular, "f", &"x".repeat(1000))]);
    for length in (0..=1536).step_by(128) {
        assert!(copy(&tar[..length], "f", &secret).is_err(), "{length}");
        assert_eq!(tree(host.path()), before, "{length}");
    }
    copy(&tar, "f", &secret).unwrap();
    assert_eq!((fs::read(&secret).unwrap().len(), mode(&secret)), (1000, 0o600));
}

#[test]
fn a_special_file_at_the_destination_is_written_to_and_not_replaced() {
    let (_host, into) = host();
    let pipe = into.join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    let mut reader = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    copy(&tar_of(&[(Regular, "f", "abc")]), "f", &pipe).unwrap();
    assert!(pipe.metadata().unwrap().file_type().is_fifo());
    let mut received = [0; 3];
    reader.read_exact(&mut received).unwrap();
    assert_eq!(&received, b"abc");
}

proptest! {
    #![proptest_config(crate::model::seeded(256))]

    #[test]
    fn no_archive_changes_anything_outside_its_destination(
        source in select(&["d", "d/."][..]),
        entries in prop::collection::vec(
            (
                select(&[Directory, Regular, Symlink, Link][..]),
                r"d(/(a|a|b|\.\.|secret)){0,3}",
                r"(\.\./){1,3}(secret)?|d/a(/secret)?",
            ),
            0..4,
        ),
    ) {
        let (host, into) = host();
        let entries = entries.iter().map(|(kind, name, text)| (*kind, name.as_str(), text.as_str()));
        let tar = tar_of(&[(Directory, "d", "")].into_iter().chain(entries).collect::<Vec<_>>());
        let before = tree(host.path());
        for _ in 0..2 {
            let _ = copy(&tar, source, &into.join("d"));
        }
        files::remove(&into.join("d")).unwrap();
        prop_assert_eq!(tree(host.path()), before);
    }
}
