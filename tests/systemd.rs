//! The shipped unit under a real systemd, which is the first process of an emulated host.
//!
//! `TORPOR_TEST_DIST` names the unpacked tarball. `make test-systemd` builds it.

mod common;

use std::path::Path;

use common::*;

const MANUAL: &str = include_str!("../docs/operations.md");

/// Shell functions for both boots. A script hands the test a fact by printing `fact NAME: VALUE`.
const PRELUDE: &str = r#"
    export PATH=/usr/local/bin:/usr/sbin:/usr/bin
    unset TORPOR_BACKEND TORPOR_CACHE
    cd /
    trap '[ $? = 0 ] || journalctl --no-pager -b -n 60' EXIT
    fact() { echo "fact $1: $2"; }
    field() { torpor show "$1" --json | sed -n "s/^  \"$2\": \"*\([^\",]*\).*/\1/p"; }
    keeper() { torpor exec "$1" -- sh -ec 'echo > /tmp/ask; cat /tmp/answer'; }
    orchestrator() { systemctl show --value -p MainPID torpor; }
"#;

/// What one boot printed. It ended in an orderly shutdown.
struct Boot(String);

impl Boot {
    fn run(disk: &Path, script: &str) -> Self {
        let mut host = emulated_host(disk, &format!("{PRELUDE}\n{script}"));
        let output = host.env("EMULATED_INIT", "systemd").output().unwrap();
        let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        println!("{printed}");
        assert!(output.status.success());
        Self(printed)
    }

    #[track_caller]
    fn fact(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(&format!("fact {name}: ")));
        value.filter(|value| !value.is_empty()).unwrap_or_else(|| panic!("no fact {name:?} was printed"))
    }
}

/// The manual's commands, from the one that starts with `start` to the end of their block.
fn manual_block(start: &str) -> &'static str {
    let from_start = &MANUAL[MANUAL.find(&format!("\n{start}")).unwrap()..];
    from_start.split("```").next().unwrap()
}

#[test]
#[ignore = "boots an emulated host twice; make test-systemd runs it"]
fn under_systemd_a_restart_leaves_vms_running_and_a_shutdown_hibernates_them_until_the_next_boot() {
    let dist = std::env::var("TORPOR_TEST_DIST").expect("run this through make test-systemd");
    let home = Home::new();
    let disk = home.scratch("host.img");
    let enable_the_service = manual_block("sudo systemd-sysusers");
    let as_the_service = manual_block("sudo -u torpor").split("torpor doctor").next().unwrap();

    let first = Boot::run(
        &disk,
        &format!(
            r#"cp -r '{dist}'/bin '{dist}'/lib /usr/local
            chmod -R a+rX /usr/local/bin/torpor* /usr/local/lib/systemd /usr/local/lib/udev
            useradd dana
            mkdir -p /etc/torpor /var/cache/torpor
            echo 'backend = "qemu"{PATIENT_TIMEOUTS}' > /etc/torpor/config.toml
            cp -a '{cache}'/guest-* /var/cache/torpor
            {enable_the_service}
            fact init "$(cat /proc/1/comm)"
            fact userfaultfd "$(stat -c '%U %a' /dev/userfaultfd)"
            fact kvm "$(stat -c '%G %a' /dev/kvm)"
            fact oomd "$(systemctl show --value -p ManagedOOMPreference torpor)"
            fact setup "$({as_the_service} torpor setup)"

            sudo -u dana torpor create awake --memory 128MiB --idle never
            torpor exec awake -- sh -ec 'mkfifo /tmp/ask /tmp/answer
                sh -c "secret=\$(head -c 9 /dev/urandom | md5sum); while read _ < /tmp/ask; do echo \$\$ \$secret > /tmp/answer; done" &'
            torpor fork awake --hibernated --prefix asleep
            fact accelerator "$(field awake accelerator)"
            for moment in before after; do
                [ $moment = before ] || systemctl restart torpor
                fact "orchestrator $moment" "$(orchestrator)"
                fact "vmm $moment" "$(field awake pid)"
                fact "keeper $moment" "$(keeper awake)"
            done
            torpor exec awake -- sh -c 'echo only in memory > /tmp/note'"#,
            cache = target_directory().join("tmp/cache").display(),
        ),
    );
    assert_eq!(first.fact("init"), "systemd");
    assert_eq!(first.fact("userfaultfd"), "torpor 600");
    assert_eq!(first.fact("kvm"), "kvm 660");
    assert_eq!(first.fact("oomd"), "omit");
    // Without the group it would not be KVM, and without the configuration it would be Firecracker if that is installed.
    assert!(first.fact("setup").contains("qemu/kvm"));
    assert_eq!(first.fact("accelerator"), "kvm");
    assert_ne!(first.fact("orchestrator before"), first.fact("orchestrator after"));
    assert!(first.fact("vmm before").parse::<u32>().is_ok());
    assert_eq!(first.fact("vmm before"), first.fact("vmm after"));
    assert_eq!(first.fact("keeper before"), first.fact("keeper after"));

    let second = Boot::run(
        &disk,
        r#"for _ in $(seq 300); do
            [ "$(field awake state)" != running ] || break
            sleep 2
        done
        fact state "$(field awake state), by $(field awake woken_by)"
        fact "the fork's state" "$(field asleep-1 state)"
        fact keeper "$(keeper awake)"
        fact note "$(torpor exec awake -- cat /tmp/note)"
        fact userfaultfd "$(stat -c '%U %a' /dev/userfaultfd)""#,
    );
    assert_eq!(second.fact("state"), "running, by startup");
    assert_eq!(second.fact("the fork's state"), "hibernated");
    assert_eq!(second.fact("keeper"), first.fact("keeper before"));
    assert_eq!(second.fact("note"), "only in memory");
    assert_eq!(second.fact("userfaultfd"), "torpor 600");
}
