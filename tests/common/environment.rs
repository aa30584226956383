//! Keeps the tests away from the fleet of whoever runs them.
//!
//! The test program's own environment is cleaned before `main`. So no process that a test starts can
//! inherit a way to another fleet, whether it is `torpor`, a script or a program on a terminal.

/// The `TORPOR_*` variables that steer the tests and name no fleet, by the start of their names.
const KEPT: [&str; 5] =
    ["TORPOR_BACKEND", "TORPOR_CACHE", "TORPOR_UNCONFINED", "TORPOR_TEST_", "TORPOR_BENCH_"];
/// What leads to an orchestrator, an archive or a service manager.
const REMOVED: [&str; 3] = ["TORPOR_", "AWS_", "NOTIFY_SOCKET"];
/// Nothing can be found or made under this path.
const NOWHERE: &str = "/dev/null/outside-the-test";

#[used]
// SAFETY: the loader calls each entry of this section as a C function, which is what this one is.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = clean;

extern "C" fn clean() {
    for (name, _) in std::env::vars_os() {
        let starts_with = |start: &&str| name.as_encoded_bytes().starts_with(start.as_bytes());
        if REMOVED.iter().any(starts_with) && !KEPT.iter().any(starts_with) {
            // SAFETY: no other thread exists before `main`.
            unsafe { std::env::remove_var(&name) };
        }
    }
    // Unset, these would lead to the system service, and to the user's own home and configuration.
    for name in ["TORPOR_HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"] {
        // SAFETY: no other thread exists before `main`.
        unsafe { std::env::set_var(name, NOWHERE) };
    }
}
