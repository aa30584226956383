//! What a VM on standby holds.

use crate::common::*;
use crate::sleeper::{Sleep, Via, create, unconfined, wake};
use crate::{Target, figure, mebibytes, proc_file, report};

/// The memory that the kernel could not drop while the process lives. Its pages of files, which are the
/// VMM's program and the warm copy, would be in the page cache without it too.
pub fn private_bytes(home: &Home, vm: &str) -> u64 {
    let rollup = proc_file(&home.show(vm)["standby_pid"], "smaps_rollup");
    (figure(&rollup, "Anonymous:") + figure(&rollup, "Swap:")) << 10
}

#[test]
#[ignore = "a benchmark"]
fn the_memory_of_a_standby_vm() {
    let home = unconfined("");
    let most = if backend() == "qemu" { 40.0 } else { 8.0 };
    for memory in ["256MiB", "4GiB"] {
        create(&home, memory, memory, "");
        wake(&home, memory, Sleep::Standby, Via::Api);
        Sleep::Standby.begin(&home, memory);
        let private = mebibytes(private_bytes(&home, memory));
        report(&format!("private memory of a standby VM of {memory}"), private, "MiB", Target::AtMost(most));
        let page_tables = figure(&proc_file(&home.show(memory)["standby_pid"], "status"), "VmPTE:") << 10;
        report("its page tables, beside that", mebibytes(page_tables), "MiB", Target::None);
    }
}
