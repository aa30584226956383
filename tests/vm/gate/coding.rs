//! A coding agent's whole session through MCP, in a real Debian image.

use crate::access::python;
use crate::coding_agent::debian_rootfs;
use crate::common::*;

#[test]
#[ignore = "slow: make test-debian"]
fn under_coding_an_agent_does_its_job_and_only_what_reaches_outside_waits() {
    let Some(rootfs) = debian_rootfs() else {
        return skip_loudly("the Debian image needs mmdebstrap, or TORPOR_TEST_ROOTFS");
    };
    let home = Home::new();
    home.set_policy("profile = 'coding'");
    home.ok(&["image", "import", "debian", rootfs.to_str().unwrap()]);
    let dry_runs = if has("observed-dry-runs") { "observed" } else { "unobserved" };
    python::run(&home, "coding_session.py", &[TORPOR, dry_runs]);
}
