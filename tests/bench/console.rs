//! What the console costs: idle beside btop, for a key in a huge fleet, and under a flood of events.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::common::*;
use crate::terminal::Terminal;
use crate::{Target, median, report};

const SIZE: (u16, u16) = (140, 40);
const IDLE_FOR: Duration = Duration::from_secs(30);
const FLOOD_ROUNDS: usize = 6;
const EVENTS_PER_ROUND: usize = 50_000;

/// A fleet of this many sleeping VMs, whose orchestrator has stopped.
fn fleet(count: u32) -> Home {
    let home = Home::new();
    home.ok(&["create", "agent"]);
    home.ok(&["hibernate", "agent"]);
    for made in (1..count).step_by(10_000) {
        home.ok(&["fork", "agent", "--hibernated", "--count", &(count - made).min(10_000).to_string()]);
    }
    home.ok(&["stop"]);
    home
}

fn console(home: &Home) -> Terminal {
    let mut terminal = Terminal::open(&home.command(&[]), SIZE, true);
    terminal.wait_for(&["▶ agent"]);
    terminal
}

/// Of all its threads, ended ones too.
fn cpu_time(terminal: &Terminal) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is given.
    let failed = unsafe {
        libc::clock_getcpuclockid(terminal.pid() as i32, &mut clock) | libc::clock_gettime(clock, &mut time)
    };
    assert_eq!(failed, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The percent of one core that each takes, over the same time.
fn idle_cpu(mut terminals: [&mut Terminal; 2]) -> [f64; 2] {
    let mut watch = |duration| {
        let start = Instant::now();
        while start.elapsed() < duration {
            terminals.iter_mut().for_each(|it| while it.read() {});
        }
        terminals.each_ref().map(|it| cpu_time(it))
    };
    let (before, after) = (watch(IDLE_FOR / 3), watch(IDLE_FOR));
    [0, 1].map(|index| (after[index] - before[index]).div_duration_f64(IDLE_FOR) * 100.0)
}

#[test]
#[ignore = "a benchmark"]
fn console_idle_beside_btop() {
    let home = fleet(50);
    let mut btop = Command::new("btop");
    btop.env("XDG_CONFIG_HOME", home.scratch(""));
    let (mut ours, mut btop) = (console(&home), Terminal::open(&btop, SIZE, true));
    btop.wait_for(&["cpu"]);
    for (case, wake) in
        [("all asleep", None), ("2 counting down to sleep", Some(["restore", "agent", "agent-1"]))]
    {
        wake.iter().for_each(|arguments| drop(home.ok(arguments)));
        let [ours, theirs] = idle_cpu([&mut ours, &mut btop]);
        report(&format!("idle console and orchestrator, 50 VMs, {case}"), ours, "%", Target::None);
        report("btop meanwhile", theirs, "%", Target::None);
        report("the one over the other", ours / theirs, "x", Target::AtMost(0.3));
    }
}

#[test]
#[ignore = "a benchmark"]
fn console_key_to_frame() {
    let homes = [100, 100_000].map(fleet);
    let mut consoles = homes.each_ref().map(|home| (console(home), Vec::new()));
    // The forks are unfolded, so that the keys move through all of them.
    for (terminal, _) in &mut consoles {
        terminal.press("z");
        terminal.wait_for(&["├ agent-1 "]);
    }
    for (key, selected) in
        [("j", "▶ ├ agent-1 "), ("G", "▶ └"), ("g", "▶ agent ")].into_iter().cycle().take(300)
    {
        for (terminal, times) in &mut consoles {
            while terminal.read() {}
            let start = Instant::now();
            terminal.press(key);
            while !terminal.read() {}
            times.push(start.elapsed().as_secs_f64() * 1000.0);
            terminal.wait_for(&[selected]);
        }
    }
    let [few, many] = consoles.map(|(_, times)| median(times));
    report("key to frame through a terminal, 100 VMs", few, "ms", Target::None);
    report("the same with 100,000", many, "ms", Target::None);
    report("the one over the other", many / few, "x", Target::AtMost(2.0));
}

/// An overview and the events that follow it, from a real fleet at work.
fn recorded_events() -> Vec<String> {
    let home = Home::new();
    home.ok(&["create", "agent"]);
    // The home's path is too long for a socket's address.
    let directory = File::open(&home.path).unwrap();
    let mut stream =
        UnixStream::connect(format!("/proc/self/fd/{}/torpor.sock", directory.as_raw_fd())).unwrap();
    stream.write_all(b"GET /v1/events HTTP/1.0\r\n\r\n").unwrap();
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok).filter(|line| line.starts_with('{'));
    let overview = lines.next();
    for line in ["hibernate agent", "restore agent", "snapshot agent", "act agent -- sleep 3", "stop"] {
        home.ok(&Vec::from_iter(line.split(' ')));
    }
    overview.into_iter().chain(lines).collect()
}

/// No real fleet makes events this fast, so real ones are played back: each as a new sample or request.
#[test]
#[ignore = "a benchmark"]
fn console_memory_under_a_flood() {
    let (events, scratch) = (recorded_events(), tempfile::tempdir().unwrap());
    let (socket, mut home) = (scratch.path().join("flood.sock"), Home::new());
    let listener = UnixListener::bind(&socket).unwrap();
    home.env.push(("TORPOR_SOCKET".into(), socket.to_str().unwrap().into()));
    let mut terminal = Terminal::open(&home.command(&[]), SIZE, true);
    let answer = |mut stream: UnixStream| {
        let head = Vec::from_iter(
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
        );
        stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n").unwrap();
        head[0].contains("/events").then_some(stream)
    };
    let mut stream = listener.incoming().find_map(|stream| answer(stream.unwrap())).unwrap();
    writeln!(stream, "{}", events[0]).unwrap();

    let template =
        Vec::from_iter(events[1..].iter().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let (start, mut resident) = (std::time::SystemTime::now(), Vec::new());
    for round in 0..FLOOD_ROUNDS {
        let mut lines = String::new();
        for index in round * EVENTS_PER_ROUND..(round + 1) * EVENTS_PER_ROUND {
            let (mut event, lap) = (template[index % template.len()].clone(), index / template.len());
            let at = humantime::format_rfc3339_millis(start + Duration::from_millis(index as u64));
            match event["type"].as_str() {
                Some("action") => event["data"]["id"] = json!(format!("act-{lap:012x}")),
                Some("sample") => event["data"]["at"] = json!(at.to_string()),
                _ => {}
            }
            lines += &format!("{event}\n");
        }
        let last = format!("round {round} is over");
        lines += &format!(
            "{}\n",
            json!({"seq": 0, "at": template[0]["at"], "type": "warning", "data": {"message": last}})
        );
        let mut writer = stream.try_clone().unwrap();
        std::thread::spawn(move || writer.write_all(lines.as_bytes()));
        terminal.wait_for(&[&last]);
        let pages = std::fs::read_to_string(format!("/proc/{}/statm", terminal.pid())).unwrap();
        let pages: f64 = pages.split(' ').nth(1).unwrap().parse().unwrap();
        resident.push(pages * rustix::param::page_size() as f64 / MIB as f64);
    }
    let (first, last) = (resident[0], resident[FLOOD_ROUNDS - 1]);
    report(&format!("console's memory after {EVENTS_PER_ROUND} events"), first, "MiB", Target::None);
    report(&format!("after {}", FLOOD_ROUNDS * EVENTS_PER_ROUND), last, "MiB", Target::None);
    report("the one over the other", last / first, "x", Target::AtMost(1.1));
}
