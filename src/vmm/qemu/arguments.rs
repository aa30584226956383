//! QEMU's command line. The machine that it describes is part of the snapshot format: a saved
//! state loads only into the same devices in the same order.

use std::os::fd::RawFd;
use std::process::Command;

use super::Qemu;
use crate::guest::SERIAL_PORT_NAME;
use crate::host::facts::CPU;
use crate::model::Accelerator;
use crate::vmm::{BASE_FILE, DISK_FILE, KERNEL_ARGUMENTS, Launch, MEMORY_FILE, Start, process};

/// The x86-64-v2 level, which current distributions and Python wheels assume.
const EMULATED_CPU: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16";

pub fn command(qemu: &Qemu, launch: &Launch, control: RawFd, agent: RawFd) -> Command {
    let mut command = Command::new(&qemu.binary);
    let mut option = |name: &str, value: &str| {
        command.args([name, value]);
    };
    option("-name", &process::mark(&launch.id));
    option("-machine", "microvm,memory-backend=ram,suppress-vmdesc=on");
    let (accelerator, cpu) = match qemu.accelerator {
        Accelerator::Kvm => ("kvm", "host"),
        Accelerator::Tcg => ("tcg,tb-size=32", EMULATED_CPU),
    };
    option("-accel", accelerator);
    option("-cpu", cpu);
    option("-smp", &launch.cpus.to_string());
    option("-m", &format!("{}B", launch.memory_bytes));
    option(
        "-object",
        &format!("memory-backend-file,id=ram,size={},mem-path={MEMORY_FILE},share=off", launch.memory_bytes),
    );
    option("-display", "none");
    option("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
    option("-global", "migration.send-configuration=off");
    option("-chardev", &format!("file,id=console,path={},append=on", crate::vmm::CONSOLE_LOG));
    option("-serial", "chardev:console");
    option("-chardev", &format!("socket,id=control,fd={control},server=on,wait=off"));
    option("-mon", "chardev=control,mode=control");
    // Each VM has its own disk, and a guest that moves to a new process is briefly open in two.
    option("-drive", &format!("if=none,id=base,file={BASE_FILE},format=raw,readonly=on,file.locking=off"));
    option("-device", "virtio-blk-device,drive=base");
    option("-drive", &format!("if=none,id=disk,file={DISK_FILE},format=raw,werror=report,file.locking=off"));
    option("-device", "virtio-blk-device,drive=disk");
    option("-chardev", &format!("socket,id=agent,fd={agent},server=on,wait=off"));
    option("-device", "virtio-serial-device,max_ports=2");
    option("-device", &format!("virtserialport,chardev=agent,name={SERIAL_PORT_NAME}"));
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-S"]);
    match &launch.start {
        Start::Restore => command.args(["-incoming", "defer"]),
        Start::Boot { kernel, initramfs } => {
            // A snapshot omits the BIOS, so only a triple fault can reboot a restored guest.
            let mut arguments = format!("{KERNEL_ARGUMENTS} reboot=t torpor.channel=serial");
            if let Some(khz) = CPU.khz.filter(|_| qemu.accelerator == Accelerator::Tcg) {
                // On a busy host an emulated guest never finishes calibrating its clock.
                arguments += &format!(" tsc_early_khz={khz} tsc=reliable no_timer_check");
            }
            command.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs).args(["-append", &arguments])
        }
    };
    command
}
