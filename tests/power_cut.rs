//! The host loses power: it is an emulated one that runs real Firecracker, and is killed with its page cache.

mod common;

use std::path::Path;
use std::process::Output;

use common::*;

fn on_emulated_host(disk: &Path, script: &str) -> (Output, String) {
    let prelude = format!(
        r#"export TORPOR_HOME=/tmp/home TORPOR_BACKEND=firecracker PATH={}:$PATH
        ask() {{ torpor exec "$1" -- sh -ec 'echo > /tmp/ask; echo "$0:" $(cat /tmp/answer note)' "$1"; }}"#,
        Path::new(TORPOR).parent().unwrap().display()
    );
    let output = emulated_host(disk, &format!("{prelude}\n{script}")).output().unwrap();
    let printed = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    (output, printed)
}

#[test]
#[ignore = "needs Firecracker and takes minutes; make test-firecracker runs it"]
fn a_power_cut_loses_nothing_that_was_acknowledged() {
    let home = Home::new();
    home.ok(&["setup"]);
    let disk = home.scratch("host.img");
    let (output, before) = on_emulated_host(
        &disk,
        r#"mkdir /tmp/home; printf '[timeouts]\nboot = "5m"\nguest = "2m"\n' > /tmp/home/config.toml; sync
        torpor create running
        torpor exec running -- sh -ec 'mkfifo /tmp/ask /tmp/answer; echo snapshot > note
            sh -c "secret=\$(head -c 9 /dev/urandom | md5sum); while read _ < /tmp/ask; do echo \$\$ \$secret > /tmp/answer; done" &'
        ask running
        torpor snapshot running
        torpor fork running --prefix asleep --count 2
        torpor exec running -- sh -ec 'echo synced > note; sync'
        for vm in asleep-1 asleep-2; do torpor exec $vm -- sh -c "echo $vm > note"; ask $vm; done
        torpor hibernate asleep-1 --cold
        torpor hibernate asleep-2
        echo CUT THE POWER; sleep 600"#,
    );
    assert_eq!(output.status.code(), Some(137), "{before}");

    let (output, after) = on_emulated_host(
        &disk,
        r#"torpor show running
        date -s '+40 days'
        torpor ls
        torpor verify
        snapshot=$(torpor snapshots running | awk '/manual/ { print $1 }')
        torpor reboot running
        torpor exec running -- sed 's/^/its disk: /' note
        torpor restore running --snapshot "$snapshot"
        for vm in running asleep-1 asleep-2; do ask $vm; done"#,
    );
    assert!(output.status.success(), "{after}");
    assert!(
        after.contains("the host restarted while it ran") && after.contains("its disk: synced"),
        "{after}"
    );
    let listed = after.lines().find(|line| line.starts_with("asleep-1 ")).unwrap();
    assert!(
        listed.contains("hibernated") && listed.contains("29d 23h"),
        "a jump of the date moved a countdown: {listed}"
    );
    let answers = |printed: &str| -> Vec<String> {
        let is_answer =
            |line: &&str| ["running: ", "asleep-1: ", "asleep-2: "].iter().any(|vm| line.starts_with(vm));
        printed.lines().filter(is_answer).map(String::from).collect()
    };
    assert_eq!((answers(&before).len(), answers(&before)), (3, answers(&after)));
}
