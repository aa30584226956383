//! Other people's implementations, from `tests/python/requirements.txt`, as judges of ours.

use std::path::Path;
use std::process::Command;

use super::http::request;
use crate::common::{Home, TORPOR, skip_loudly, target_directory};

/// Runs a script of `tests/python`, which must succeed.
#[track_caller]
pub fn run(home: &Home, script: &str, args: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut python = Command::new(target_directory().join("python/bin/python"));
    python.arg(root.join("tests/python").join(script)).args(args).envs(home.environment());
    match python.output() {
        Ok(output) => {
            assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr))
        }
        Err(_) => skip_loudly(&format!("{script} needs the Python environment that make test creates")),
    }
}

#[test]
fn the_openapi_document_is_valid() {
    let (home, name) = (Home::new(), "openapi.json");
    home.ok(&["ls"]);
    std::fs::write(home.scratch(name), request(&home, "", "GET /v1/openapi.json", "").body).unwrap();
    run(&home, "validate_openapi.py", &[home.scratch(name).to_str().unwrap()]);
}

#[test]
fn the_official_mcp_client_can_work_in_a_vm_but_only_through_the_gate() {
    run(&Home::new(), "mcp_session.py", &[TORPOR]);
}
