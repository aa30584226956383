//! gVisor beside the host itself, a bare `runsc` and emulated QEMU, all on the files of one Debian image.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::json;

use crate::common::*;
use crate::contest::{contest, timed};
use crate::sleeper::{Sleep, Via, unconfined, wake};
use crate::{Target, mebibytes, report};

/// Makes what the jobs need, in the current directory.
const PREPARE: &str = r#"mkdir source; cp -r /usr/lib/python3.11/[a-e]* source; cd source; git init -q; git add .
    git -c user.name=bench -c user.email=bench@localhost commit -qm first; git gc -q; cd ..
    python3 -c 'print("import json"); [print(f"def test_{n}(tmp_path): (tmp_path / str({n})).write_text(json.dumps([*range(999)]))") for n in range(200)]' > test_many.py"#;
const JOBS: [(&str, &str); 4] = [
    ("A Python venv", "rm -rf venv; python3 -m venv venv"),
    ("A suite of 200 tests", "python3 -m pytest -q test_many.py"),
    ("A git clone", "rm -rf clone; git clone -q --no-local source clone"),
    ("Starting 200 processes", "for n in $(seq 200); do /bin/true; done"),
];

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// As root, or as root in a user namespace.
fn privileged(program: &str) -> Command {
    if rustix::process::geteuid().is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", program]);
    command
}

/// A shell that reads its commands from a pipe.
struct Shell(Child);

impl Shell {
    fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Returns when the script has succeeded.
    fn run(&mut self, script: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "(set -e; {script}) > /dev/null; /bin/echo status $?")
            .unwrap();
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "status 0\n", "{script}");
    }
}

impl Drop for Shell {
    /// The shell ends with its input, and its sandbox with it.
    fn drop(&mut self) {
        self.0.stdin = None;
        self.0.wait().unwrap();
    }
}

/// An OCI bundle of the image, for `runsc` as it is usually run, but with no network and its files on disk.
struct Bundle(PathBuf);

impl Bundle {
    fn unpack(home: &Home) -> Self {
        let bundle = Self(home.scratch("bundle"));
        std::fs::create_dir_all(bundle.0.join("rootfs/workspace")).unwrap();
        let mut tar = Command::new("tar");
        succeed(
            tar.args(["--exclude=./dev/*", "-xf"])
                .arg(kept("test-debian-rootfs.tar"))
                .current_dir(bundle.0.join("rootfs")),
        );
        let spec = json!({
            "ociVersion": "1.0.0",
            "process": { "args": ["/bin/sh"], "cwd": "/workspace", "env": ["PATH=/usr/bin:/bin", "HOME=/root"] },
            "root": { "path": "rootfs" },
        });
        std::fs::write(bundle.0.join("config.json"), spec.to_string()).unwrap();
        bundle
    }

    fn runsc(&self, arguments: &[&str]) -> Command {
        let mut command = privileged("runsc");
        command.args([
            "--network=none",
            "--ignore-cgroups",
            &format!("--overlay2=root:dir={}", self.0.display()),
        ]);
        command.arg("--root").arg(self.0.join("state")).args(arguments).current_dir(&self.0);
        command
    }

    /// The host's own kernel, on the bundle's files.
    fn native(&self) -> Shell {
        let enter = "mount --rbind /dev rootfs/dev; exec chroot rootfs env -i PATH=/usr/bin:/bin sh -c 'cd workspace; exec sh'";
        Shell::start(privileged("unshare").args(["--mount", "sh", "-ec", enter]).current_dir(&self.0))
    }
}

fn home_with_debian() -> Option<Home> {
    if backend() != "qemu" {
        not_for_this_backend("gVisor is compared with emulated QEMU");
        return None;
    }
    let home = unconfined("");
    home.ok(&["image", "import", "debian", kept("test-debian-rootfs.tar").to_str().unwrap()]);
    Some(home)
}

fn create(home: &Home, vm: &str, backend: &str) {
    home.ok(&[
        "create",
        vm,
        "--backend",
        backend,
        "--image",
        "debian",
        "--memory",
        "1GiB",
        "--cpus",
        "2",
        "--idle",
        "never",
    ]);
}

#[test]
#[ignore = "a benchmark"]
fn an_agents_work() {
    let Some(home) = home_with_debian() else { return };
    let bundle = Bundle::unpack(&home);
    // The host's shell changes the bundle's files, so it gets a copy of its own.
    let copy = Bundle(home.scratch("native"));
    succeed(Command::new("cp").arg("-a").args([&bundle.0, &copy.0]));
    let mut native = copy.native();
    let mut bare = Shell::start(&mut bundle.runsc(&["run", "bare"]));
    native.run(PREPARE);
    bare.run(PREPARE);
    for backend in ["gvisor", "qemu"] {
        create(&home, backend, backend);
        home.sh(backend, PREPARE);
    }
    for (title, script) in JOBS {
        let [_, bare, gvisor, qemu] = contest(
            title,
            3,
            [
                ("the host", &mut || timed(|| native.run(script))),
                ("bare runsc", &mut || timed(|| bare.run(script))),
                ("Torpor on gVisor", &mut || timed(|| home.sh("gvisor", script))),
                ("Torpor on QEMU", &mut || timed(|| home.sh("qemu", script))),
            ],
        );
        let has_targets = title == JOBS[0].0;
        let target = |target| if has_targets { target } else { Target::None };
        report(&format!("{title}: QEMU ÷ gVisor"), qemu / gvisor, "", target(Target::AtLeast(5.0)));
        report(&format!("{title}: gVisor ÷ bare runsc"), gvisor / bare, "", target(Target::AtMost(1.2)));
    }
}

#[test]
#[ignore = "a benchmark"]
fn wakes_and_forks_by_memory_in_use() {
    let Some(home) = home_with_debian() else { return };
    let bundle = Bundle::unpack(&home);
    for filled in [0, 100, 400] {
        let fill = format!("head -c {} /dev/urandom > /dev/shm/fill", filled * MIB);
        let vm = format!("with-{filled}");
        create(&home, &vm, "gvisor");
        home.sh(&vm, &fill);
        home.ok(&["hibernate", &vm]);
        let image = format!("--image-path={vm}");
        let mut bare = Shell::start(&mut bundle.runsc(&["run", &vm]));
        bare.run(&fill);
        succeed(&mut bundle.runsc(&["checkpoint", "--compression=none", &image, &vm]));
        drop(bare);

        let mut restore_bare = || {
            succeed(&mut bundle.runsc(&["delete", "--force", "restored"]));
            timed(|| {
                let mut shell = Shell::start(&mut bundle.runsc(&["restore", &image, "restored"]));
                shell.run("true");
                shell
            })
        };
        let title = format!("A wake on gVisor, {filled} MiB filled");
        let [bare, warm, _] = contest(
            &title,
            5,
            [
                ("bare runsc restore", &mut restore_bare),
                ("Torpor, warm", &mut || wake(&home, &vm, Sleep::Warm, Via::Exec)),
                ("Torpor, hot", &mut || wake(&home, &vm, Sleep::Standby, Via::Exec)),
            ],
        );
        report(&format!("{title}: warm ÷ bare"), warm / bare, "", Target::AtMost(1.2));

        let forks =
            Vec::from_iter(home.list(&["fork", &vm, "--count", "4"]).iter().map(|fork| text(&fork["name"])));
        let bytes: u64 = forks.iter().map(|fork| home.show(fork)["memory_bytes"].as_u64().unwrap()).sum();
        report(
            &format!("memory of each of 4 forks, {filled} MiB filled"),
            mebibytes(bytes / 4),
            "MiB",
            Target::None,
        );
        forks.iter().chain([&vm]).for_each(|vm| drop(home.ok(&["rm", vm, "--purge", "--yes"])));
    }
}
