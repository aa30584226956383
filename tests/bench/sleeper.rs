//! Puts a VM to sleep in a chosen way, and times its wake.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Child;
use std::time::Duration;

use crate::api::Connection;
use crate::common::*;
use crate::contest::timed;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sleep {
    Standby,
    Warm,
    /// It has no warm copy, but its chunks are still in the page cache, as just after a sleep.
    ColdInCache,
    /// All of it is read from the disk.
    Cold,
}

/// How the first command reaches the orchestrator.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Via {
    /// The time includes starting the `torpor` process.
    Exec,
    Api,
}

impl Via {
    /// Where Firecracker runs in an emulated host, starting a client there would cost as much as a wake.
    pub fn judged() -> Self {
        if backend() == "qemu" { Self::Exec } else { Self::Api }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Exec => "by exec",
            Self::Api => "by API",
        }
    }
}

impl Sleep {
    pub fn begin(self, home: &Home, vm: &str) {
        let flags: &[&str] = match self {
            Self::Standby => &["--standby"],
            Self::Warm => &[],
            Self::ColdInCache | Self::Cold => &["--cold"],
        };
        if self == Self::Warm && home.show(vm)["tier"] == "cold" {
            // Only a sleep makes a warm copy.
            first_output(home, vm);
        }
        let asleep = home.list(&[&["hibernate", vm], flags].concat()).remove(0);
        assert_eq!(asleep["standby_pid"].is_u64(), self == Self::Standby, "{asleep}");
        settle(home);
        if self == Self::Cold {
            drop_store_from_page_cache(home);
        }
    }

    fn temperature(self) -> &'static str {
        match self {
            Self::Standby => "hot",
            Self::Warm => "warm",
            Self::ColdInCache | Self::Cold => "cold",
        }
    }
}

/// Its VMMs run as an ordinary user's do, and as the bare one does: with no jail.
pub fn unconfined(config: &str) -> Home {
    let mut home = Home::with_config(config);
    home.env.push(("TORPOR_UNCONFINED".into(), "1".into()));
    home
}

/// A guest that has run its command before, as the bare one has.
pub fn create(home: &Home, vm: &str, memory: &str, script: &str) {
    home.ok(&["create", vm, "--memory", memory]);
    home.sh(vm, &format!("{script}/bin/echo awake"));
}

/// Waits for the work that follows a hibernation, which a later wake would not meet.
pub fn settle(home: &Home) {
    let mut before = home.json(&["status"]);
    loop {
        std::thread::sleep(Duration::from_millis(800));
        let now = home.json(&["status"]);
        if std::mem::replace(&mut before, now.clone()) == now {
            return;
        }
    }
}

/// The packs, their index and the prefetch files. Only pages that are on the disk can be dropped.
fn drop_store_from_page_cache(home: &Home) {
    for path in [home.files("store/default"), home.files("prefetch")].concat() {
        if let Ok(file) = File::open(path) {
            file.sync_all().unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
    }
}

/// A guest touches only some of its pages, so without this every later wake would count as cold too.
fn read_back_warm_files(home: &Home) {
    for path in home.files("warm").iter().filter(|path| path.ends_with("memory")) {
        if let Ok(mut file) = File::open(path) {
            std::io::copy(&mut file, &mut std::io::sink()).unwrap();
        }
    }
}

/// A `torpor exec` that has printed its command's output. It is waited for when it is dropped.
pub struct Answered(Child);

impl Drop for Answered {
    fn drop(&mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

pub fn first_output(home: &Home, vm: &str) -> Answered {
    let mut client = home.spawn(&["exec", vm, "--", "/bin/echo", "awake"]);
    let mut line = String::new();
    BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "awake\n", "{:?}", client.wait_with_output());
    Answered(client)
}

/// The milliseconds until the output of a first command.
pub fn wake(home: &Home, vm: &str, sleep: Sleep, via: Via) -> f64 {
    wake_by(home, vm, sleep, || match via {
        Via::Exec => timed(|| first_output(home, vm)),
        Via::Api => {
            let connection = Connection::open(home);
            timed(|| connection.first_output(vm))
        }
    })
}

/// Returns what `call` does, which must wake the VM. The VM is left asleep.
pub fn wake_by<T>(home: &Home, vm: &str, sleep: Sleep, mut call: impl FnMut() -> T) -> T {
    loop {
        sleep.begin(home, vm);
        let outcome = call();
        let last = &home.show(vm)["last_wake"];
        if last["temperature"] != sleep.temperature() {
            assert_eq!(sleep, Sleep::Warm, "{last}");
            println!("a wake of {vm} was cold and is repeated: the host took its pages back");
            read_back_warm_files(home);
            continue;
        }
        if std::env::var_os("TORPOR_BENCH_PHASES").is_some() {
            println!("{sleep:?}: {}, of which the commit {}", last["phases"], last["commit_ms"]);
        }
        // Nothing of this wake may run beside the next entrant. A lazily paged guest has no memory file,
        // and making one would only take time.
        let is_paged = sleep.temperature() == "cold" && backend() == "firecracker";
        let next = if is_paged { Sleep::ColdInCache } else { Sleep::Warm };
        next.begin(home, vm);
        return outcome;
    }
}
