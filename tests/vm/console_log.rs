//! A guest that floods its console.

use std::io::Write;

use crate::common::*;

/// The processes that trim this home's logs while no orchestrator runs.
fn trimmers(home: &Home) -> usize {
    let arguments = format!("--trim-logs\0{}", home.path.display());
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let command_lines = processes.filter_map(|process| std::fs::read(process.path().join("cmdline")).ok());
    command_lines.filter(|line| String::from_utf8_lossy(line).contains(&arguments)).count()
}

#[test]
fn a_flooded_console_stays_bounded_without_an_orchestrator() {
    let home = Home::new();
    home.ok(&["create", "a", "--run", "yes a line"]);
    eventually("the log reports a gap", || home.ok(&["logs", "a"]).contains("bytes came too fast"));
    home.ok(&["exec", "a", "--", "true"]);
    let vm = home.show("a");
    let console = home.path.join("vms").join(text(&vm["id"])).join("console.log");
    let size = || console.metadata().unwrap().len();

    // The second round shows that the next orchestrator's trimmer takes the place of the first.
    for _ in 0..2 {
        home.kill_orchestrator();
        // This stands for the minutes that a serial port needs to carry as much.
        let mut log = std::fs::File::options().append(true).open(&console).unwrap();
        log.write_all(&vec![b'x'; 2 * MIB as usize]).unwrap();
        eventually("the log is cut down", || size() < MIB);
        eventually("the guest's output goes on", || size() > MIB / 2);
        home.ok(&["ls"]);
        eventually("the former trimmer has ended", || trimmers(&home) == 1);
    }

    home.kill_orchestrator();
    kill(vm["pid"].as_u64().unwrap());
    eventually("the trimmer ends with the last VMM", || trimmers(&home) == 0);
}
