//! A guest beside a container of the same image, which Debian's runc runs inside that guest.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::debian::{self, sh_as};

const PROBE: &str = include_str!("probe.sh");

/// The facts that differ, the last of them only for root. `docs/guests.md` explains each.
const DOCUMENTED: [&str; 7] = [
    "can link from /tmp to /var/tmp",
    "can run from /dev/shm",
    "mount /dev",
    "mount /dev/shm",
    "mount /sys",
    "mount /sys/fs/cgroup",
    "CapEff",
];

/// Mounts the image's own device again, so that the container has nothing that the agent added.
const MAKE_BUNDLE: &str = "
mkdir -p /tmp/torpor-test && cd /tmp/torpor-test && mkdir image upper work rootfs
mount -r /dev/$(grep -lx 1 /sys/block/vd*/ro | cut -d / -f 4) image
mount -t overlay overlay -o lowerdir=image,upperdir=upper,workdir=work rootfs
runc spec && cat config.json";

fn facts(printed: &str) -> BTreeMap<&str, &str> {
    printed.lines().filter_map(|line| line.split_once(" =")).collect()
}

#[test]
#[ignore = "slow: make test-debian"]
fn a_guest_differs_from_a_container_of_its_image_only_as_the_manual_says() {
    let Some(home) = debian::home_with_vm(&[]) else { return };
    let mut config: Value = serde_json::from_str(&sh_as(&home, "root", MAKE_BUNDLE)).unwrap();
    // These are the changes that Docker makes to runc's example.
    config["root"]["readonly"] = json!(false);
    config["process"]["terminal"] = json!(false);
    config["process"]["noNewPrivileges"] = json!(false);
    assert_eq!(config["mounts"][0]["destination"], "/proc");
    config["mounts"][0]["options"] = json!(["nosuid", "nodev", "noexec"]);
    config["process"]["env"] = json!([format!("PATH={}", debian::IMAGE_PATH), "FROM_IMAGE=yes"]);
    config["process"]["args"] = json!(["sh", "-c", PROBE]);
    let for_root = json!(["CAP_DAC_OVERRIDE", "CAP_FOWNER"]);
    let as_root = json!({"bounding": for_root, "effective": for_root, "permitted": for_root});

    for (flags, user, capabilities) in [
        (&[][..], json!({"uid": 1000, "gid": 1000, "additionalGids": [1000, 50]}), json!({})),
        (&["--user", "root"], json!({"uid": 0, "gid": 0, "additionalGids": [0]}), as_root),
    ] {
        let is_root = user["uid"] == 0;
        config["process"]["user"] = user;
        config["process"]["capabilities"] = capabilities;
        let run = "cd /tmp/torpor-test; printf %s \"$0\" > config.json; runc run probe";
        let container =
            home.ok(&["exec", "a", "--user", "root", "--", "sh", "-ec", run, &config.to_string()]);
        let guest = home.ok(&[&["exec", "a"], flags, &["--", "sh", "-c", PROBE]].concat());
        let container = facts(&container);
        let guest = facts(&guest);
        assert!(container.len() > 500 && container.contains_key("file /run/app"), "{container:?}");

        // A guest has more devices and files than a container, which is no difference to a program.
        let mut differences = BTreeMap::new();
        for (fact, value) in &container {
            if guest.get(fact) != Some(value) {
                differences.insert(*fact, (value, guest.get(fact)));
            }
        }
        let mut documented = Vec::from(DOCUMENTED);
        documented.retain(|fact| is_root || *fact != "CapEff");
        documented.sort();
        assert_eq!(Vec::from_iter(differences.keys().copied()), documented, "{flags:?}: {differences:#?}");
    }
}
