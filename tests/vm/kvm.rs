//! QEMU with KVM, as root on a host without udev. `make test-kvm` runs this and the conformance suite there.

use std::os::unix::fs::MetadataExt;

use crate::common::*;

#[test]
#[ignore = "needs the emulated host; make test-kvm runs it"]
fn doctor_promises_kvm_and_create_uses_it_although_the_device_is_roots_alone() {
    let device =
        || std::fs::metadata("/dev/kvm").map(|device| (device.uid(), device.mode() & 0o777)).unwrap();
    assert_eq!(device(), (0, 0o600));
    let home = Home::new();
    let diagnosis = home.ok(&["doctor"]);
    assert!(diagnosis.contains("new VMs run on qemu/kvm"), "{diagnosis}");
    let vm = home.json(&["create", "a"]);
    assert_eq!((text(&vm["backend"]), text(&vm["accelerator"])), ("qemu".into(), "kvm".into()));

    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", vm["pid"])).unwrap().flatten();
    let mut open_files = descriptors.filter_map(|descriptor| std::fs::read_link(descriptor.path()).ok());
    assert!(
        open_files.any(|file| file.to_string_lossy().contains("kvm-vcpu")),
        "QEMU holds no KVM processor"
    );
    assert_eq!(device(), (0, 0o600), "the device was opened to others");
}
