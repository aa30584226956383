//! `torpor cp` beside this host's `cp -rH`, over generated trees, in all three directions.
//!
//! `TORPOR_TEST_SEED` chooses other trees.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::*;

/// The operands, in a directory that holds what `generate_case` makes.
const OPERANDS: [(&str, &str); 12] = [
    ("tree", "new"),
    ("tree/", "new/"),
    ("tree/.", "new"),
    ("tree", "old"),
    ("tree/.", "old/tree"),
    ("link-to-tree", "old"),
    ("link-to-file", "new"),
    ("file", "old"),
    ("file", "old-file"),
    ("file", "link-to-old-file"),
    ("file", "new/"),
    ("tree", "old-file"),
];

const NAMES: [&[u8]; 8] = [
    b"a",
    b"with space",
    b"-dash",
    b".hidden",
    b"new\nline",
    "caf\u{e9}".as_bytes(),
    b"not-utf8-\xff",
    &[b'n'; 160],
];
const LINK_TARGETS: [&str; 6] = ["a", "../a", "/etc/passwd", "./a//b/.", "a/", "nowhere"];
const FILE_MODES: [u32; 7] = [0o644, 0o600, 0o755, 0o444, 0o666, 0o777, 0o4755];
const DIRECTORY_MODES: [u32; 4] = [0o755, 0o700, 0o777, 0o750];

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

fn generate_file(path: &Path, modes: &[u32], random: &mut Random) {
    let zeros = vec![0; random.pick(&[0, 0, 0, 70_000])];
    let length = random.pick(&[0, 1, 511, 512, 3000]);
    let noise = Vec::from_iter((0..length).map(|_| random.below(256) as u8));
    fs::write(path, [&zeros[..], &noise, &zeros].concat()).unwrap();
    fs::set_permissions(path, Permissions::from_mode(random.pick(modes))).unwrap();
}

/// Fills `tree`, and gives `older` other versions of some of its files and directories.
fn generate_tree(tree: &Path, older: &Path, depth: u32, random: &mut Random) {
    fs::create_dir(tree).unwrap();
    fs::set_permissions(tree, Permissions::from_mode(random.pick(&DIRECTORY_MODES))).unwrap();
    let mut last_file = None;
    for name in NAMES.map(|name| OsString::from_vec(name.into())) {
        let path = tree.join(&name);
        match (random.below(8), &last_file) {
            (0 | 1, _) if depth > 0 => generate_tree(&path, &older.join(&name), depth - 1, random),
            (2, _) => symlink(random.pick(&LINK_TARGETS), path).unwrap(),
            (3, Some(original)) => fs::hard_link(original, path).unwrap(),
            (4, _) => {
                generate_file(&path, &FILE_MODES, random);
                fs::create_dir_all(older).unwrap();
                generate_file(&older.join(name), &[0o600, 0o664, 0o755], random);
            }
            (5 | 6, _) => {
                generate_file(&path, &FILE_MODES, random);
                last_file = Some(path);
            }
            _ => {}
        }
    }
}

fn generate_case(case: &Path, random: &mut Random) {
    fs::create_dir_all(case.join("old/tree")).unwrap();
    generate_tree(&case.join("tree"), &case.join("old/tree"), 2, random);
    generate_file(&case.join("file"), &FILE_MODES, random);
    generate_file(&case.join("old-file"), &[0o600, 0o664], random);
    for name in ["tree", "file", "old-file"] {
        symlink(name, case.join(format!("link-to-{name}"))).unwrap();
    }
}

fn generate_cases(root: &Path, seed: u64) {
    let mut random = Random(seed);
    for index in 0..OPERANDS.len() {
        generate_case(&root.join(index.to_string()), &mut random);
    }
}

/// The kind, mode and content of everything in a tar stream.
fn describe(tar: &[u8]) -> BTreeMap<PathBuf, String> {
    let mut found: BTreeMap<PathBuf, String> = BTreeMap::new();
    for entry in tar::Archive::new(tar).entries().unwrap() {
        let mut entry = entry.unwrap();
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        let kind = entry.header().entry_type();
        let link = entry.link_name().unwrap().unwrap_or_default();
        let description = if kind.is_hard_link() {
            found[&*link].clone()
        } else {
            let mode = entry.header().mode().unwrap() & 0o7777;
            format!("{kind:?} {mode:o} {link:?} {:.8}", blake3::hash(&content).to_string())
        };
        found.insert(entry.path().unwrap().into(), description);
    }
    found
}

fn local_tar(directory: &Path) -> Vec<u8> {
    Command::new("tar").arg("-cC").arg(directory).arg(".").output().unwrap().stdout
}

/// Runs a command under the umask that guests have, and says whether it succeeded.
fn succeeds(command: &mut Command) -> bool {
    // SAFETY: the closure makes one system call, and touches no memory.
    let command = unsafe {
        command.pre_exec(|| {
            libc::umask(0o022);
            Ok(())
        })
    };
    command.output().unwrap().status.success()
}

#[test]
fn cp_leaves_what_cp_r_leaves_into_out_of_and_between_guests() {
    let seed = std::env::var("TORPOR_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let home = Home::new();
    home.ok(&["create", "a"]);
    let [sources, expected, downloaded] =
        ["sources", "expected", "downloaded"].map(|name| home.scratch(name));
    for root in [&sources, &expected, &downloaded] {
        generate_cases(root, seed);
    }
    let archive = home.scratch("sources.tar");
    fs::write(&archive, local_tar(&sources)).unwrap();
    home.ok(&["cp", archive.to_str().unwrap(), "a:"]);
    home.sh("a", "for root in sources uploaded between; do mkdir $root; tar -xf sources.tar -C $root; done");

    let on_host = |root: &Path| root.to_str().unwrap().to_owned();
    let directions = [
        (on_host(&sources), "a:uploaded".into()),
        ("a:sources".into(), on_host(&downloaded)),
        ("a:sources".into(), "a:between".into()),
    ];
    for (index, (source, destination)) in OPERANDS.into_iter().enumerate() {
        let mut reference = Command::new("cp");
        reference.args(["-rH", source, destination]).current_dir(expected.join(index.to_string()));
        let should_succeed = succeeds(&mut reference);
        for (from, to) in &directions {
            let args = ["cp", &format!("{from}/{index}/{source}"), &format!("{to}/{index}/{destination}")];
            assert_eq!(succeeds(&mut home.command(&args)), should_succeed, "{args:?}");
        }
    }

    let expected = describe(&local_tar(&expected));
    assert!(expected.len() > 200);
    let guest_tar = |root| home.run(&["exec", "a", "--", "tar", "-cC", root, "."]).stdout;
    for (direction, tar) in [
        ("into", guest_tar("uploaded")),
        ("out of", local_tar(&downloaded)),
        ("between", guest_tar("between")),
    ] {
        let found = describe(&tar);
        for path in expected.keys().chain(found.keys()) {
            assert_eq!(
                found.get(path),
                expected.get(path),
                "{path:?}, copied {direction} guests with seed {seed}"
            );
        }
    }

    // What a generated tree cannot show: holes, owners and special files.
    home.sh(
        "a",
        "mkdir odd; truncate -s 8M odd/holes; mkfifo odd/pipe; cp -r odd copy; chown 7:8 copy/holes",
    );
    let warned = String::from_utf8(home.run(&["cp", "a:odd/.", "a:copy"]).stderr).unwrap();
    assert!(warned.contains("skipped pipe"), "{warned}");
    assert_eq!(home.sh("a", "stat -c '%s %b %u:%g' copy/holes"), "8388608 0 7:8");
}
