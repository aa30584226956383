//! The only two ways in which a test may end without having checked its promise. `tests/tally` counts both.

use std::io::Write;

/// Says that this host lacks something that the test needs. With `CI` set, the test fails instead.
#[track_caller]
pub fn skip_loudly(why: &str) {
    assert!(std::env::var_os("CI").is_none_or(|value| value.is_empty()), "no test may skip in CI: {why}");
    announce("SKIPPED", why);
}

/// Says that the test is about something that only another backend does.
pub fn not_for_this_backend(why: &str) {
    announce("NOT FOR THIS BACKEND", why);
}

/// Whether the backend under test has a capability. Only one that the manual declares can excuse a check.
pub fn has(capability: &str) -> bool {
    assert!(
        include_str!("../../docs/backends.md").contains(&format!("\n| `{capability}` |")),
        "{capability} is not declared"
    );
    super::backend() != "gvisor"
}

/// For a test that is all about a capability: says so if the backend lacks it.
pub fn lacks(capability: &str) -> bool {
    if !has(capability) {
        not_for_this_backend(&format!("it lacks {capability}"));
    }
    !has(capability)
}

/// Writes past the test harness, which hides what a passing test prints. One write keeps the line whole.
fn announce(kind: &str, why: &str) {
    let thread = std::thread::current();
    let line = format!("\n*** {kind}: {}: {why} ***\n", thread.name().unwrap_or("a test"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}
