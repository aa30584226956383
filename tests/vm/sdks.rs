//! E2B's own SDKs against Torpor, and the OpenAI Agents SDK on top of them.
//!
//! The Makefile installs each from `tests/python` or `tests/javascript`.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::access::http::port_of;
use crate::access::token;
use crate::common::*;
use crate::stand_ins::path_with_torpor;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn base_rootfs() -> PathBuf {
    kept("test-base-rootfs.tar")
}

/// Runs a script that drives an SDK, with nothing set but what a user of Torpor would set.
fn drive(program: &str, arguments: &[&str], rootfs: &Path, scheme: &str) {
    let home = Home::with_config("[e2b]\nlisten = 0\n");
    home.ok(&["image", "import", "base", rootfs.to_str().unwrap()]);
    // The first guest takes the longest, and the SDKs wait only a minute.
    home.ok(&["create", "first", "--image", "base", "--memory", "512MiB"]);
    home.ok(&["rm", "first", "--purge", "--yes"]);
    let url = format!("{scheme}://127.0.0.1:{}", port_of(&home, "e2b"));
    let mut command = Command::new(target_directory().join(program));
    command.args(arguments).current_dir(ROOT).env_clear().envs(home.environment()).env("TORPOR", TORPOR);
    command
        .env("E2B_API_URL", &url)
        .env("E2B_SANDBOX_URL", &url)
        .env("E2B_API_KEY", token(&home, "bot", "runner", &[]));
    for name in ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"] {
        command.env(name, home.path.join("listener.crt"));
    }
    succeed(command.env("SDK_MODULES", target_directory().join("javascript")), "all is well");
    let entries = home.ok(&["audit"]);
    assert!(entries.contains("through E2B's API") && !entries.contains("authenticate"), "{entries}");
}

fn succeed(command: &mut Command, last_words: &str) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains(last_words), "{printed}");
}

#[test]
#[ignore = "make test runs it on gVisor, where it is quick"]
fn the_newest_python_sdk_works_as_it_is() {
    let Some(rootfs) = crate::coding_agent::debian_rootfs() else {
        return skip_loudly("the Debian image needs mmdebstrap, or TORPOR_TEST_ROOTFS");
    };
    drive("python/bin/python", &["tests/python/e2b_session.py"], &rootfs, "http");
}

#[test]
#[ignore = "make test-sdks runs it"]
fn the_newest_python_sdk_works_over_tls() {
    drive("python/bin/python", &["tests/python/e2b_session.py"], &base_rootfs(), "https");
}

#[test]
#[ignore = "make test-sdks runs it"]
fn the_oldest_python_sdk_works() {
    drive("python-agents/bin/python", &["tests/python/e2b_session.py"], &base_rootfs(), "http");
}

#[test]
#[ignore = "make test-sdks runs it"]
fn the_newest_javascript_sdk_works_over_tls() {
    drive("node/bin/node", &["tests/javascript/e2b_session.cjs", "e2b"], &base_rootfs(), "https");
}

#[test]
#[ignore = "make test-sdks runs it"]
fn the_oldest_javascript_sdk_works() {
    drive("node/bin/node", &["tests/javascript/e2b_session.cjs", "e2b-oldest"], &base_rootfs(), "http");
}

#[test]
#[ignore = "make test-sdks runs it"]
fn the_openai_agent_works_sleeps_wakes_and_has_its_refund_held() {
    let home = Home::new();
    let mut example = Command::new(target_directory().join("python-agents/bin/python"));
    example.arg(Path::new(ROOT).join("examples/e2b/refund.py")).arg(base_rootfs()).arg("--approve");
    example.envs(home.environment()).env("PATH", path_with_torpor()).env("TMPDIR", home.scratch(""));
    succeed(&mut example, "The payment server got 1 refund, with the real key.");
}
