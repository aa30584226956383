//! Wakes by a request, the tunnel's throughput, and the orchestrator's memory under long streams.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::common::*;
use crate::{Target, median, report};

const WAKES: usize = 15;
const TRANSFERS: usize = 5;
/// How long a slow reader stalls, at the start and after each eighth of a stream.
const STALL: Duration = Duration::from_secs(1);

/// `TORPOR_BENCH_STREAM_MIB` shortens a trial run. The report names the size.
fn stream_mib() -> u64 {
    std::env::var("TORPOR_BENCH_STREAM_MIB").map_or(1024, |mib| mib.parse().unwrap())
}

/// A VM that serves `/workspace` over HTTP, and the host's port for that.
fn web_server(home: &Home, more_flags: &[&str]) -> u16 {
    let vm = home.json(&[&["create", "web", "--idle", "never", "--publish", "0:80"], more_flags].concat());
    home.sh("web", "echo hello > index.html; httpd -p 80 -h /workspace");
    vm["ports"][0]["host_port"].as_u64().unwrap() as u16
}

fn get(port: u16, path: &str) -> TcpStream {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    socket
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

#[test]
#[ignore = "a benchmark"]
fn a_request_to_a_sleeping_vm() {
    let home = Home::new();
    let port = web_server(&home, &[]);
    let asleep = |wake: &dyn Fn()| {
        home.ok(&["hibernate", "web"]);
        // Listing waits for the housekeeping that follows a sleep, which would compete with the wake.
        home.ok(&["ls"]);
        let millis = 1000.0 * seconds(wake);
        assert_eq!(home.show("web")["last_wake"]["temperature"], "warm");
        millis
    };
    let exec = || drop(home.ok(&["exec", "web", "--", "true"]));
    let request = || assert!(std::io::read_to_string(get(port, "/")).unwrap().ends_with("hello\n"));
    let (execs, requests): (Vec<f64>, Vec<f64>) =
        (0..WAKES).map(|_| (asleep(&exec), asleep(&request))).unzip();
    let (exec, request) = (median(execs), median(requests));
    report("warm wake by exec, until it has ended, median", exec, "ms", Target::None);
    report("warm wake by an HTTP request, until its response, median", request, "ms", Target::None);
    report("wake by request / wake by exec", request / exec, "x", Target::AtMost(1.2));
}

#[test]
#[ignore = "a benchmark"]
fn the_tunnels_throughput() {
    let (home, mib) = (Home::new(), stream_mib().min(256));
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    let port = web_server(&home, &["--allow", &address]);
    home.sh("web", &format!("truncate -s {mib}M big"));

    let outward =
        seconds(|| assert!(std::io::copy(&mut get(port, "/big"), &mut std::io::sink()).unwrap() > mib * MIB));
    report(
        &format!("{mib} MiB out of a guest through a published port"),
        mib as f64 / outward,
        "MiB/s",
        Target::None,
    );

    let serving = std::thread::spawn(move || {
        let mut socket = server.accept().unwrap().0;
        assert!(socket.read(&mut [0; 4096]).unwrap() > 0);
        write!(socket, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", mib * MIB).unwrap();
        let block = vec![0; MIB as usize];
        (0..mib).for_each(|_| socket.write_all(&block).unwrap());
    });
    let inward = seconds(|| drop(home.sh("web", &format!("wget -qO /dev/null http://{address}/"))));
    serving.join().unwrap();
    report(&format!("{mib} MiB into a guest through the proxy"), mib as f64 / inward, "MiB/s", Target::None);
}

/// The seconds that `client` takes to download `mib` from `server`, or to upload them.
fn transfer_seconds(home: &Home, server: &TcpListener, client: &str, is_upload: bool, mib: u64) -> f64 {
    let serve = || {
        let mut socket = server.accept().unwrap().0;
        if is_upload {
            assert_eq!(std::io::copy(&mut socket, &mut std::io::sink()).unwrap(), mib * MIB);
        } else {
            let block = vec![0; MIB as usize];
            (0..mib).for_each(|_| socket.write_all(&block).unwrap());
        }
    };
    let copy = if is_upload { format!("if=/dev/zero count={}", mib * 16) } else { "of=/dev/null".into() };
    std::thread::scope(|scope| {
        scope.spawn(serve);
        seconds(|| drop(home.sh("a", &format!("{client} -e dd bs=65536 {copy}"))))
    })
}

/// A forward stands for the proxy. It is the same tunnel without the proxy's first request, so the same `dd`
/// can use both ways out.
#[test]
#[ignore = "a benchmark"]
fn throughput_without_a_proxy() {
    let mib = stream_mib().min(256);
    let home = Home::with_config("[network]\nhosts = { 'bulk.test' = '127.0.0.1' }\n");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let forward = format!("9000:bulk.test:{port}");
    home.ok(&[
        "create",
        "a",
        "--idle",
        "never",
        "--forward",
        &forward,
        "--allow",
        &format!("bulk.test:{port}"),
    ]);
    for (is_upload, way) in [(false, "into"), (true, "out of")] {
        let rate = |client: &str| mib as f64 / transfer_seconds(&home, &server, client, is_upload, mib);
        let (tunnelled, captured): (Vec<f64>, Vec<f64>) = (0..TRANSFERS)
            .map(|_| (rate("nc 127.0.0.1 9000"), rate(&format!("nc bulk.test {port}"))))
            .unzip();
        let tunnelled = median(tunnelled);
        let captured = median(captured);
        report(
            &format!("{mib} MiB {way} a guest through the proxy's tunnel"),
            tunnelled,
            "MiB/s",
            Target::None,
        );
        report(&format!("{mib} MiB {way} a guest without a proxy"), captured, "MiB/s", Target::None);
        let ratio = format!("without a proxy / the proxy's tunnel, {way} a guest");
        report(&ratio, captured / tunnelled, "x", Target::AtLeast(0.8));
    }
}

/// Heap and stacks, without mapped files.
fn anonymous_mib(pid: u64) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    kib.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

fn read_slowly(mut stream: impl Read, bytes: u64) {
    for _ in 0..8 {
        std::thread::sleep(STALL);
        assert_eq!(
            std::io::copy(&mut stream.by_ref().take(bytes / 8), &mut std::io::sink()).unwrap(),
            bytes / 8
        );
    }
    std::io::copy(&mut stream, &mut std::io::sink()).unwrap();
}

#[test]
#[ignore = "a benchmark"]
fn the_orchestrators_memory_under_a_slow_reader() {
    let (home, mib) = (Home::new(), stream_mib());
    let port = web_server(&home, &[]);
    home.sh("web", &format!("truncate -s {mib}M big"));
    let orchestrator = home.json(&["status"])["pid"].as_u64().unwrap();
    let measure = |way: &str, stream: &(dyn Fn() + Sync)| {
        let (before, mut peak) = (anonymous_mib(orchestrator), 0.0);
        std::thread::scope(|scope| {
            let streaming = scope.spawn(stream);
            while !streaming.is_finished() {
                peak = anonymous_mib(orchestrator).max(peak);
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let measure = format!("orchestrator's growth at its peak, {mib} MiB through {way}");
        report(&measure, peak - before, "MiB", Target::AtMost(16.0));
    };
    measure("a port", &|| read_slowly(get(port, "/big"), mib * MIB));
    measure("exec", &|| {
        let mut exec =
            home.command(&["exec", "web", "--", "cat", "big"]).stdout(Stdio::piped()).spawn().unwrap();
        read_slowly(exec.stdout.take().unwrap(), mib * MIB);
        assert!(exec.wait().unwrap().success());
    });
    measure("cp", &|| {
        let copy = home.scratch("big");
        let mut cp = home.command(&["cp", "web:big", copy.to_str().unwrap()]).spawn().unwrap();
        // `cp` writes to a file, so it is made slow by being stopped.
        while cp.try_wait().unwrap().is_none() {
            signal(cp.id().into(), rustix::process::Signal::STOP);
            std::thread::sleep(STALL);
            signal(cp.id().into(), rustix::process::Signal::CONT);
            std::thread::sleep(2 * STALL);
        }
        assert_eq!(copy.metadata().unwrap().len(), mib * MIB);
    });
}
