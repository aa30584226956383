//! Commands, copies and the channel that carries them.

use std::io::{BufRead, BufReader, Read, Write};

use rustix::process::Signal;

use crate::common::*;

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

#[test]
fn commands_stream_pass_on_their_status_and_leave_daemons_running() {
    let home = Home::new();
    home.ok(&["create", "agent"]);

    let output = home.run(&["exec", "agent", "--", "sh", "-c", "echo out; echo err >&2; exit 7"]);
    assert_eq!(
        (output.status.code(), &output.stdout[..], &output.stderr[..]),
        (Some(7), &b"out\n"[..], &b"err\n"[..])
    );
    assert_eq!(home.run(&["exec", "agent", "--", "no-such-program"]).status.code(), Some(127));
    assert_eq!(home.run(&["exec", "nobody", "--", "true"]).status.code(), Some(125));
    assert_eq!(home.ok(&["exec", "agent", "--", "echo", "$HOME; 'x'"]), "$HOME; 'x'");
    assert_eq!(home.sh("agent", "pwd; id -u; stat -f -c %T /dev/shm"), "/workspace\n0\ntmpfs");
    assert!(home.ok(&["exec", "agent", "-t", "--", "tty"]).starts_with("/dev/pts/"));

    let mut cat = home.spawn(&["exec", "agent", "--", "cat"]);
    let (mut stdout, mut line) = (BufReader::new(cat.stdout.take().unwrap()), String::new());
    cat.stdin.as_ref().unwrap().write_all(b"before the end\n").unwrap();
    stdout.read_line(&mut line).unwrap();
    assert_eq!(line, "before the end\n");
    signal(cat.id().into(), Signal::TERM);
    let _open_stdin = cat.stdin.take();
    assert_eq!(cat.wait().unwrap().code(), Some(128 + 15));

    let daemon = home.sh("agent", "sleep 100000 & echo $!; (true &); (true &)");
    assert_eq!(home.sh("agent", &format!("awk '{{ print $2, $4 }}' /proc/{daemon}/stat")), "(sleep) 1");
    eventually("orphans are reaped", || !home.sh("agent", "ps -o stat").contains('Z'));

    let (there, back) = (home.scratch("there"), home.scratch("back"));
    std::fs::create_dir_all(there.join("a dir")).unwrap();
    std::fs::write(there.join("a dir/file"), noise(300_000)).unwrap();
    home.ok(&["hibernate", "agent"]);
    home.ok(&["cp", there.to_str().unwrap(), "agent:/workspace/copy"]);
    home.ok(&["cp", "agent:copy", back.to_str().unwrap()]);
    assert!(std::fs::read(back.join("a dir/file")).unwrap() == noise(300_000));
    assert!(home.fails(&["cp", "agent:absent", back.to_str().unwrap()]).contains("absent"));

    home.sh("agent", "echo a line for the log > /dev/console");
    home.ok(&["hibernate", "agent"]);
    assert!(home.ok(&["logs", "agent"]).contains("a line for the log"));
    assert_eq!(home.state("agent"), "hibernated");
}

#[test]
fn a_snapshot_taken_while_the_channel_is_busy_restores_to_a_working_channel() {
    let home = Home::new();
    home.ok(&["create", "agent"]);
    let sent = noise(8 << 20);

    // Nobody reads its output yet, so both directions back up.
    let mut cat = home.spawn(&["exec", "agent", "--", "cat"]);
    let (mut stdin, mut stdout) = (cat.stdin.take().unwrap(), cat.stdout.take().unwrap());
    let mut received = vec![0; 1 << 20];
    std::thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || stdin.write_all(sent));
        let mut stdout = &mut stdout;
        let reading = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            stdout.read_exact(&mut received).unwrap();
            home.ok(&["fork", "agent"]);
            (&mut stdout).take(2 << 20).read_to_end(&mut received).unwrap();
            home.ok(&["snapshot", "agent"]);
        }));
        stdout.read_to_end(&mut received).unwrap();
        reading.unwrap();
    });
    assert!(cat.wait().unwrap().success());
    assert!(received == sent, "the stream did not carry on through the snapshots");
    assert_eq!(home.sh("agent-1", "echo working"), "working");

    let mut flood = home.spawn(&["exec", "agent", "--", "yes"]);
    flood.stdout.as_mut().unwrap().read_exact(&mut [0; 100_000]).unwrap();
    home.ok(&["hibernate", "agent"]);
    let flood = flood.wait_with_output().unwrap();
    assert_eq!(flood.status.code(), Some(125));
    assert!(String::from_utf8_lossy(&flood.stderr).contains("hibernated"));
    assert_eq!(home.sh("agent", "killall yes; echo working"), "working");
}
