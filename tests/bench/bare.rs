//! The baselines: a VMM driven by hand, with Torpor's kernel and nothing else of Torpor's.
//!
//! Its guest is as little as can run a command: a shell on the serial port, in an initramfs, with no disk.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};

use crate::common::*;

const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev; mkdir /dev/shm; mount -t tmpfs shm /dev/shm; mkdir /proc; mount -t proc proc /proc
stty -echo; echo booted
while read -r line; do eval \"$line\"; done
";
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet loglevel=1 panic=-1 pci=off";

/// A snapshot of the bare guest.
pub struct Bare {
    directory: tempfile::TempDir,
    mebibytes: u64,
}

/// Ends its process when it is dropped.
pub struct Guest {
    process: Child,
    console: BufReader<ChildStdout>,
}

impl Guest {
    fn start(mut command: Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { console: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn expect(&mut self, word: &str) {
        assert!(
            (&mut self.console).lines().any(|line| line.unwrap().trim() == word),
            "the guest never said {word}"
        );
    }

    fn run(&mut self, script: &str) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{script}/bin/echo awake").unwrap();
        self.expect("awake");
    }

    /// Returns at the output of its first command.
    fn answering(mut self) -> Self {
        self.run("");
        self
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Lets the next process that is started have this descriptor, under the same number.
fn inheritable<T: AsFd>(descriptor: T) -> T {
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::empty()).unwrap();
    descriptor
}

pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    fn attach(command: &mut Command) -> (Self, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        command.args(["-chardev", &format!("socket,id=qmp,fd={}", theirs.as_raw_fd())]);
        command.args(["-mon", "chardev=qmp,mode=control"]);
        (Self(BufReader::new(ours)), inheritable(theirs))
    }

    fn until(&mut self, is_it: impl Fn(&Value) -> bool) {
        let mut messages =
            (&mut self.0).lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        assert!(messages.any(|message| {
            assert!(message["error"].is_null(), "{message}");
            is_it(&message)
        }));
    }

    fn execute(&mut self, command: &str, arguments: Value) {
        writeln!(self.0.get_ref(), "{}", json!({ "execute": command, "arguments": arguments })).unwrap();
        self.until(|message| message.get("return").is_some());
    }

    /// QEMU's ordinary save, to a descriptor and at full speed, made durable.
    pub fn save(&mut self, path: &Path) {
        let file = File::create(path).unwrap();
        let (descriptors, mut space) =
            ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let request = json!({ "execute": "getfd", "arguments": { "fdname": "stream" } }).to_string();
        rustix::net::sendmsg(
            self.0.get_ref(),
            &[IoSlice::new(request.as_bytes())],
            &mut control,
            SendFlags::empty(),
        )
        .unwrap();
        self.until(|message| message.get("return").is_some());
        self.execute("migrate-set-parameters", json!({ "max-bandwidth": 1u64 << 40 }));
        self.execute("stop", json!({}));
        self.execute("migrate", json!({ "uri": "fd:stream" }));
        self.until(|message| message["data"]["status"] == "completed");
        file.sync_all().unwrap();
        File::open(path.parent().unwrap()).unwrap().sync_all().unwrap();
    }
}

impl Bare {
    /// Boots a guest on the backend under test, runs `script` in it and saves it. `vm` lends its BusyBox.
    pub fn new(home: &Home, vm: &str, mebibytes: u64, script: &str) -> Self {
        let bare = Self { directory: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), mebibytes };
        std::fs::create_dir_all(bare.path("root/bin")).unwrap();
        home.ok(&["cp", &format!("{vm}:/bin/busybox"), bare.path("root/bin/busybox").to_str().unwrap()]);
        std::fs::write(bare.path("root/init"), INIT).unwrap();
        bare.shell("cd root; chmod +x init; find . | bin/busybox cpio -o -H newc > ../initramfs 2>/dev/null");
        let blobs = home.cache.join("guest-v1");
        // The record's name ends in a version, which rises whenever the way of making the kernel changes.
        let is_kernel_record =
            |file: &PathBuf| file.file_name().unwrap().to_string_lossy().starts_with("kernel-");
        let record = files_under(&blobs).into_iter().filter(is_kernel_record).max().unwrap();
        let kernel: Value = serde_json::from_slice(&std::fs::read(record).unwrap()).unwrap();
        let kernel = blobs.join(text(&kernel["elf"]["digest"]) + ".blob");
        if backend() == "qemu" {
            bare.save_on_qemu(&kernel, script)
        } else {
            bare.save_on_firecracker(&kernel, script)
        }
        bare
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Some hosts take idle pages back within seconds, which must not count against a baseline.
    pub fn cached(&self, name: &str) -> &Self {
        std::io::copy(&mut File::open(self.path(name)).unwrap(), &mut std::io::sink()).unwrap();
        self
    }

    pub fn time<T>(&self, work: impl FnOnce(&Self) -> T) -> f64 {
        crate::contest::timed(|| work(self))
    }

    pub fn shell(&self, script: &str) {
        assert!(
            Command::new("sh").args(["-ec", script]).current_dir(self.path("")).status().unwrap().success()
        );
    }

    fn qemu(&self, memory: &str) -> Command {
        let has_kvm = std::fs::read_to_string("/proc/cpuinfo")
            .unwrap()
            .split_whitespace()
            .any(|it| it == "vmx" || it == "svm");
        let processor = if has_kvm { "kvm -cpu host" } else { "tcg,tb-size=32 -cpu qemu64" };
        let arguments = format!(
            "-machine microvm,memory-backend=ram,suppress-vmdesc=on -accel {processor} -m {0}M -object {memory},id=ram,size={0}M \
             -nodefaults -no-user-config -no-reboot -display none -serial stdio -global migration.x-events=on \
             -global migration.send-configuration=off -global migration.store-global-state=off",
            self.mebibytes
        );
        let mut command = Command::new("qemu-system-x86_64");
        command.args(arguments.split_whitespace()).current_dir(self.path(""));
        command
    }

    fn save_on_qemu(&self, kernel: &Path, script: &str) {
        let mut command = self.qemu("memory-backend-file,mem-path=memory,share=on");
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        let khz = crate::figure(&cpuinfo.replace(['\t', ':', '.'], " "), "bogomips") * 500;
        let arguments =
            format!("{KERNEL_ARGUMENTS} reboot=t tsc_early_khz={khz} tsc=reliable no_timer_check");
        command.arg("-kernel").arg(kernel).args(["-initrd", "initramfs", "-append", &arguments]);
        let (mut monitor, _theirs) = Monitor::attach(&mut command);
        let mut guest = Guest::start(command);
        guest.expect("booted");
        guest.run(script);
        monitor.execute("qmp_capabilities", json!({}));
        monitor.execute("stop", json!({}));
        monitor.execute("xen-save-devices-state", json!({ "filename": "state", "live": false }));
        drop(guest);
        // The stream is saved from a restored guest, so that neither form carries the firmware.
        let (_guest, mut monitor) = self.monitored("memory-backend-file,mem-path=memory,share=off", "state");
        monitor.save(&self.path("stream"));
        self.shell("sync memory");
    }

    fn monitored(&self, memory: &str, file: &str) -> (Guest, Monitor) {
        let mut command = self.qemu(memory);
        let saved = inheritable(File::open(self.path(file)).unwrap());
        command.args(["-incoming", "defer"]);
        let (mut monitor, _theirs) = Monitor::attach(&mut command);
        let guest = Guest::start(command);
        monitor.execute("qmp_capabilities", json!({}));
        monitor.execute("migrate-incoming", json!({ "uri": format!("fd:{}", saved.as_raw_fd()) }));
        // Input that comes before the state is loaded is lost with the serial port's former state.
        monitor.until(|message| message["event"] == "RESUME");
        (guest.answering(), monitor)
    }

    /// Spawns the VMM, maps the memory file and runs a command.
    pub fn restore(&self) -> Guest {
        self.restore_from("memory")
    }

    pub fn restore_from(&self, memory: &str) -> Guest {
        if backend() == "qemu" {
            return self.monitored(&format!("memory-backend-file,mem-path={memory},share=off"), "state").0;
        }
        let (guest, mut api) = self.firecracker();
        let memory = json!({ "backend_type": "File", "backend_path": memory });
        let load = json!({ "snapshot_path": "state", "mem_backend": memory, "resume_vm": true });
        request(&mut api, "PUT /snapshot/load", load);
        guest.answering()
    }

    /// QEMU's ordinary restore.
    pub fn restore_from_stream(&self) -> (Guest, Monitor) {
        self.monitored("memory-backend-ram", "stream")
    }

    fn firecracker(&self) -> (Guest, UnixStream) {
        let socket = format!("{:?}.sock", std::thread::current().id());
        let _ = std::fs::remove_file(self.path(&socket));
        let mut command = Command::new("firecracker");
        command.args(["--api-sock", &socket, "--level", "Error"]).current_dir(self.path(""));
        let guest = Guest::start(command);
        loop {
            match UnixStream::connect(self.path(&socket)) {
                Ok(api) => return (guest, api),
                Err(_) => std::thread::sleep(Duration::from_micros(500)),
            }
        }
    }

    fn save_on_firecracker(&self, kernel: &Path, script: &str) {
        let (mut guest, mut api) = self.firecracker();
        let arguments = format!("{KERNEL_ARGUMENTS} reboot=k i8042.noaux i8042.nomux i8042.dumbkbd");
        let boot = json!({ "kernel_image_path": kernel, "initrd_path": "initramfs", "boot_args": arguments });
        request(&mut api, "PUT /boot-source", boot);
        request(&mut api, "PUT /machine-config", json!({ "vcpu_count": 1, "mem_size_mib": self.mebibytes }));
        request(&mut api, "PUT /actions", json!({ "action_type": "InstanceStart" }));
        guest.expect("booted");
        guest.run(script);
        request(&mut api, "PATCH /vm", json!({ "state": "Paused" }));
        request(
            &mut api,
            "PUT /snapshot/create",
            json!({ "snapshot_path": "state", "mem_file_path": "memory" }),
        );
    }
}

fn request(api: &mut UnixStream, line: &str, body: Value) {
    let body = body.to_string();
    api.write_all(format!("{line} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .unwrap();
    let mut reply = [0; 1024];
    let length = api.read(&mut reply).unwrap();
    assert!(reply.starts_with(b"HTTP/1.1 204"), "{line}: {}", String::from_utf8_lossy(&reply[..length]));
}
