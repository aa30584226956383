//! Debian's Docker and Podman in a guest. `make test-containers` runs these.

use serde_json::json;

use super::cgroups::{CONFIG_WITH_KEY, wake_blocked};
use super::debian;
use crate::common::*;
use crate::sockets::*;

/// The container serves a secret that is only in its memory, and works for as long as it has `/busy`.
const CONTAINER: &str = "
head -c 16 /dev/urandom | md5sum > /dev/shm/index.html; httpd -h /dev/shm
while sleep 1; do while [ -e /busy ]; do :; done; done";
const MAKE_IMAGE: &str =
    "mkdir -p box/bin; cp /bin/busybox box/bin; chroot box /bin/busybox --install -s /bin";

/// `start` readies the engine, and prints the name of its storage driver. Its containers are in `cgroup`.
fn check_engine(engine: &str, start: &str, cgroup: &str) {
    let hosts = "[network.hosts]\n'allowed.test' = '127.0.0.1'\n'refused.test' = '127.0.0.1'\n";
    let home = Home::with_config(&format!("{CONFIG_WITH_KEY}\n{hosts}"));
    let server = Server::start();
    let Some(()) = debian::add_image(&home, "containers", "root") else { return };
    let rule = format!("allowed.test:{}", server.port);
    let machine = ["--image", "debian", "--memory", "768MiB", "--idle", "never", "--credential", "key"];
    let vm = home.json(&[&["create", "a", "--allow", &rule, "--publish", "0:8080"], &machine[..]].concat());
    assert!(home.sh("a", start).starts_with("overlay"));
    home.sh("a", &format!("{MAKE_IMAGE}; tar -cC box . | {engine} import - box"));
    home.ok(&[
        "exec", "a", "--", engine, "run", "-d", "--name", "web", "-p", "8080:80", "box", "sh", "-c",
        CONTAINER,
    ]);
    let inside =
        |vm: &str, script: &str| home.spawn(&["exec", vm, "--", engine, "exec", "web", "sh", "-c", script]);
    let printed = |vm: &str, script: &str| {
        let output = inside(vm, script).wait_with_output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap().trim().to_owned()
    };
    let port = host_port(&vm, 0);
    eventually("the container serves its port", || get(port).is_some());
    let secret = get(port).unwrap();

    let fetch = |host: &str| format!("wget -qO- http://{host}:{}/", server.port);
    let check_egress = || {
        let client = inside("a", &fetch("allowed.test"));
        let mut request = server.accept();
        request.message();
        request.send("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello");
        assert_eq!(client.wait_with_output().unwrap().stdout, b"hello");
    };
    check_egress();
    let refusal = printed("a", &fetch("refused.test"));
    assert!(refusal.contains("Connection refused"), "{refusal}");
    assert!(home.show("a").to_string().contains("refused.test"));

    wake_blocked(&home);
    let events =
        home.ok(&["exec", "a", "--force", "--", "sh", "-c", &format!("cat {cgroup}/*/cgroup.events")]);
    assert!(events.contains("populated 1\nfrozen 1") && !events.contains("frozen 0"), "{events}");
    home.ok(&["unblock", "a"]);
    assert_eq!(get(port).as_ref(), Some(&secret));
    check_egress();

    // A fork has the same container, and no egress.
    home.ok(&["fork", "a"]);
    assert_eq!(printed("a-1", "wget -qO- http://127.0.0.1/"), secret);
    assert!(printed("a-1", &fetch("allowed.test")).contains("Connection refused"));
    assert!(!server.was_called());
    home.ok(&["rm", "a-1", "--purge", "--yes"]);

    // The container's work is seen, and the engine's own upkeep is not enough to keep the VM awake.
    printed("a", "touch /busy");
    home.ok(&["set", "a", "--idle", "3s"]);
    eventually("it is seen to be busy", || home.show("a")["kept_awake_by"] == json!(["CPU use"]));
    super::stays_up(&home, "a");
    printed("a", "rm /busy");
    eventually("it sleeps", || home.state("a") == "hibernated");
    assert_eq!(get(port), Some(secret));
}

#[test]
#[ignore = "slow: make test-containers"]
fn a_docker_container_is_a_workload_like_any_other() {
    let start = "dockerd > /var/log/docker.log 2>&1 &
        until docker version > /dev/null 2>&1; do kill -0 $! || { cat /var/log/docker.log >&2; exit 1; }; sleep 2; done
        docker info --format '{{.Driver}}'";
    check_engine("docker", start, "/sys/fs/cgroup/docker");
}

#[test]
#[ignore = "slow: make test-containers"]
fn a_podman_container_is_a_workload_like_any_other() {
    check_engine(
        "podman",
        "podman info --format '{{.Store.GraphDriverName}}'",
        "/sys/fs/cgroup/libpod_parent",
    );
}
