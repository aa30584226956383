//! Requests and hosts that cannot work each give one clear error, lose nothing and leave no process.

use crate::common::*;
use crate::stand_ins::path_with;

#[test]
fn a_request_that_cannot_be_met_says_why_and_changes_nothing() {
    let home = Home::with_config("[retention]\nmaximum = \"90 days\"");
    home.ok(&["create", "agent", "--memory", "200 MB", "--retain", "5 min"]);
    for (request, cause) in [
        (&["create", "agent"][..], "already exists"),
        (&["create", "../x"], "not a valid name"),
        (&["create", "x", "--memory", "lots"], "not a size"),
        (&["create", "x", "--retain", "soon"], "not a duration"),
        (&["create", "x", "--retain", "91d"], "maximum of 90d"),
        (&["create", "x", "--memory", "900TiB"], "this host has"),
        (&["create", "x", "--memory", "256"], "too little"),
        (&["create", "x", "--cpus", "200"], "CPUs"),
        (&["create", "x", "--image", "absent"], "absent"),
        (&["hibernate", "agnet"], "try: agent"),
        (&["restore", "other/agent"], "no VM named other/agent"),
        (&["restore", "agent", "--snapshot", "snap-000000000000"], "no snapshot"),
        (&["fork", "agent", "--prefix", &"x".repeat(62)], "shorter --prefix"),
        (&["recover", "agent"], "it is running"),
        (&["retain", "agent", "1y"], "maximum of 90d"),
        (&["rm", "agent"], "--yes"),
    ] {
        let error = home.fails(request);
        assert!(error.contains(cause), "{request:?}: {error}");
    }
    assert_eq!((home.list(&["ls"]).len(), home.vmms().len(), home.list(&["snapshots"]).len()), (1, 1, 0));
    assert_eq!(home.sh("agent", "echo alive"), "alive");
}

#[test]
fn a_missing_vmm_is_named_with_the_way_to_get_it() {
    let mut home = Home::new();
    home.env.push(("PATH".into(), "/nonexistent".into()));
    let error = home.fails(&["create", "agent"]);
    assert!(error.contains("is not installed") && error.contains("try: "), "{error}");
    let doctor = home.run(&["doctor"]);
    assert_eq!(doctor.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&doctor.stdout).contains("is not installed"));
    assert!(home.list(&["ls"]).is_empty());
}

#[test]
fn a_guest_that_never_boots_leaves_nothing_behind() {
    let home = Home::new();
    let ready = home.json(&["setup"]);
    assert_eq!(ready["backend"], backend());
    home.configure("pool.templates = 0\n[timeouts]\nboot = \"30ms\"");
    let error = home.fails(&["create", "agent"]);
    assert!(
        error.contains("did not boot") && error.contains("30ms") && error.contains("nothing was created"),
        "{error}"
    );
    assert_eq!((home.list(&["ls"]).len(), home.vmms(), home.files("vms")), (0, vec![], vec![]));
}

#[test]
fn auto_passes_over_a_vmm_that_cannot_boot() {
    use std::os::unix::fs::PermissionsExt;
    let mut home = Home::new();
    let broken = home.scratch("bin");
    std::fs::create_dir(&broken).unwrap();
    std::fs::write(broken.join("firecracker"), "#!/bin/sh\necho 'no KVM after all' >&2; exit 1").unwrap();
    std::fs::set_permissions(broken.join("firecracker"), std::fs::Permissions::from_mode(0o755)).unwrap();
    let path = path_with(&broken);
    home.env.extend([("TORPOR_BACKEND".into(), "auto".into()), ("PATH".into(), path)]);

    assert_eq!(home.json(&["create", "agent"])["backend"], "qemu");
    assert_eq!(home.json(&["status"])["backend"], "qemu");
    let keeper = home.start_keeper("agent");
    home.ok(&["hibernate", "agent"]);
    assert_eq!(home.ask_keeper("agent"), keeper);
}
