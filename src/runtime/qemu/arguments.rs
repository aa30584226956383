//! QEMU's command line. The machine that it describes is part of the snapshot format: a saved
//! state loads only into the same devices in the same order.
//!
//! It names no file of a VM's, so a process can wait, half configured, for whichever VM wakes next.

use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::guest::SERIAL_PORT_NAME;
use crate::host::facts::CPU;
use crate::model::Accelerator;
use crate::runtime::directory::{
    BASE_FILE, CONSOLE_LOG, DISK_FILE, INITRAMFS_FILE, KERNEL_FILE, MEMORY_FILE, mount_files,
};
use crate::runtime::process;
use crate::runtime::version::Version;
use crate::runtime::vmm::{KERNEL_ARGUMENTS, Launch, Shape, Start};

/// The x86-64-v2 level, which current distributions and Python wheels assume.
const EMULATED_CPU: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16";

/// Keeps every virtio queue at the 1024 entries that guests were offered before QEMU 11.1. From then on
/// the queues are shorter by default, and a snapshot from an earlier version does not fit into them.
pub const QUEUE_OVERRIDE: [&str; 2] = ["-global", "virtio-mmio.x-override-queue-size=1024"];

/// An earlier QEMU refuses `QUEUE_OVERRIDE`.
pub fn needs_queue_override(version: &str) -> bool {
    Version::parse(version) >= Some(Version(11, 1, 0))
}

pub fn command(
    binary: &Path,
    accelerator: Accelerator,
    launch: &Launch,
    [first_control, control, agent]: [RawFd; 3],
) -> Command {
    let mut command = Command::new(binary);
    let mut option = |name: &str, value: &str| {
        command.args([name, value]);
    };
    option("-name", process::MARK);
    option("-machine", "microvm,suppress-vmdesc=on");
    match accelerator {
        Accelerator::Kvm => {
            option("-accel", "kvm");
            option("-cpu", host_cpu(launch.shape));
        }
        _ => {
            option("-accel", "tcg,tb-size=32");
            option("-cpu", EMULATED_CPU);
        }
    }
    option("-smp", &launch.shape.cpus.to_string());
    option("-m", &format!("{}B", launch.shape.memory_bytes));
    option("-display", "none");
    option("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
    option("-global", "migration.send-configuration=off");
    option("-global", "migration.x-events=on");
    option("-chardev", &format!("file,id=console,path={CONSOLE_LOG},append=on"));
    option("-serial", "chardev:console");
    // QEMU can lose a connection that it accepts while its monitor starts, so the first one comes ready-made.
    option("-chardev", &format!("socket,id=first,fd={first_control}"));
    option("-qmp", "chardev:first");
    option("-chardev", &format!("socket,id=control,fd={control},server=on,wait=off"));
    option("-qmp", "chardev:control");
    option("-device", &format!("virtio-blk-device,drive={BASE_FILE}"));
    // A write that finds the host's disk full stops the guest, which would otherwise lose the data
    // and remount its disk read-only. The policy is not part of the saved state.
    option("-device", &format!("virtio-blk-device,drive={DISK_FILE},werror=enospc,rerror=report"));
    option("-chardev", &format!("socket,id=agent,fd={agent},server=on,wait=off"));
    option("-device", "virtio-serial-device,max_ports=2");
    option("-device", &format!("virtserialport,chardev=agent,name={SERIAL_PORT_NAME}"));
    for name in mount_files(launch.shape.mounts) {
        option("-device", &format!("virtio-blk-device,drive={name}"));
    }
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-S", "--preconfig"]);
    match &launch.start {
        Start::Restore | Start::Paged => command.args(["-incoming", "defer"]),
        Start::Boot { .. } => {
            // A snapshot omits the BIOS, so only a triple fault can reboot a restored guest.
            let mut arguments = format!("{KERNEL_ARGUMENTS} reboot=t torpor.channel=serial");
            if accelerator == Accelerator::Tcg
                && let Some(khz) = CPU.khz
            {
                // On a busy host an emulated guest never finishes calibrating its clock.
                arguments += &format!(" tsc_early_khz={khz} tsc=reliable no_timer_check");
            }
            command.args(["-kernel", KERNEL_FILE, "-initrd", INITRAMFS_FILE, "-append", &arguments])
        }
    };
    if accelerator == Accelerator::Tcg {
        // Huge pages round the emulator's buffers up by 3 MiB a VM, and make no wake quicker.
        // SAFETY: it is a plain system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| rustix::thread::disable_transparent_huge_pages(true).or(Ok(()))) };
    }
    command
}

/// Performance counters and nested virtualisation widen a guest's reach into the host's kernel. A guest of
/// version 1 has seen them, and its snapshot loads only into a processor that still has them.
fn host_cpu(shape: Shape) -> &'static str {
    if shape.version == 1 { "host" } else { "host,pmu=off,vmx=off,svm=off" }
}

/// The requests that give a waiting process its VM's memory and disks, and have it build the machine.
pub fn completion(launch: &Launch) -> Vec<(&'static str, Value)> {
    // Merging equal pages across guests would let one learn by timing what another holds.
    let memory = json!({
        "qom-type": "memory-backend-file", "id": "ram", "size": launch.shape.memory_bytes,
        "mem-path": MEMORY_FILE, "share": false, "merge": false,
    });
    // Each VM has its own disk, and a guest that moves to a new process is briefly open in two.
    let disk = |name: &str| {
        json!({
            "driver": "file", "node-name": name, "filename": name, "locking": "off",
            "read-only": name != DISK_FILE, "discard": "unmap",
        })
    };
    let mut requests = vec![
        ("object-add", memory),
        ("qom-set", json!({ "path": "/machine", "property": "memory-backend", "value": "ram" })),
        ("blockdev-add", disk(BASE_FILE)),
        ("blockdev-add", disk(DISK_FILE)),
    ];
    requests.extend(mount_files(launch.shape.mounts).iter().map(|name| ("blockdev-add", disk(name))));
    requests.push(("x-exit-preconfig", json!({})));
    requests
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::process::Lifetime;

    #[test]
    fn a_machine_of_the_first_version_keeps_the_processor_that_it_booted_on() {
        let processor = |version| {
            let shape = Shape { memory_bytes: 1, cpus: 1, mounts: 0, version };
            let launch = Launch {
                directory: "vm".into(),
                shape,
                start: Start::Restore,
                lifetime: Lifetime::Independent,
            };
            let command = command(Path::new("qemu"), Accelerator::Kvm, &launch, [3, 4, 5]);
            command.get_args().skip_while(|argument| *argument != "-cpu").nth(1).unwrap().to_owned()
        };
        assert_eq!(processor(1), "host");
        assert_ne!(processor(2), "host");
    }
}
