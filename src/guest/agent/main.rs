//! `torpor-guest`: a guest's init and agent as process 1, and a small tool for anyone else.
//!
//! It is one thread around one `epoll`, without the `torpor` library or an async runtime: under
//! emulation, every instruction on the wake path is translated afresh.

mod boot;
mod cgroups;
mod commands;
mod console;
mod copy;
mod exec_plan;
mod export;
mod files;
mod flow;
mod health;
mod jobs;
mod launch;
mod listeners;
mod log;
mod memory;
mod memory_guard;
mod mount_images;
mod net;
mod opener;
mod paths;
mod poller;
mod process;
mod process_table;
mod relay;
mod server;
mod spare;
mod supervisor;
mod system_file;
mod transport;
mod tunnels;
mod user;
mod wake;
#[path = "../wire/mod.rs"]
mod wire;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

const AGENT_PATH: &str = "/.torpor/torpor-guest";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    // Process 1 of a container inside the guest is only a tool.
    if std::process::id() == 1 && arguments.first().is_some_and(|name| name == "/init") {
        init(arguments.get(1).is_some_and(|argument| argument == wire::IN_SANDBOX));
    }
    let arguments = arguments.get(1..).unwrap_or_default();
    // Under the name of a system program, the arguments are that program's and not a verb.
    if let Some(status) = boot::helpers::run(arguments) {
        return status;
    }
    let outcome = match (arguments.first().and_then(|verb| verb.to_str()), arguments) {
        (Some("pack"), [_, path]) => copy::pack(Path::new(path), io::stdout().lock()),
        (Some("unpack"), [_, path]) => copy::unpack(io::stdin().lock(), Path::new(path)),
        (Some("export"), [_]) => export::export(io::stdout().lock()),
        (Some("files"), [_]) => files::serve(io::stdin(), io::stdout().lock()),
        (Some("paths"), [_, request]) => paths::serve(request.as_encoded_bytes()),
        (Some("mount-images"), [_, paths @ ..]) => mount_images::mount_all(paths),
        (Some("sync"), [_]) => {
            rustix::fs::sync();
            Ok(())
        }
        (Some("pack" | "unpack" | "sync"), _) => {
            say("usage: torpor-guest pack PATH | unpack DEST | sync");
            return ExitCode::from(2);
        }
        _ => return relay::to_host(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "{}", error.to_string().replace('\n', "\\n"));
            ExitCode::FAILURE
        }
    }
}

/// Runs as process 1. If the boot fails, the guest restarts, which makes its VMM exit.
fn init(is_in_sandbox: bool) -> ! {
    let start = if is_in_sandbox { boot::sandbox::start } else { boot::boot };
    match std::panic::catch_unwind(|| start().and_then(server::Server::new)) {
        Ok(Ok(server)) => server.run(),
        Ok(Err(error)) => say(error),
        Err(_) => say("the boot panicked"),
    }
    let _ = rustix::termios::tcdrain(io::stderr());
    let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    std::process::exit(1)
}

/// From now on, what this process mounts is seen by no other. It must have one thread.
fn enter_private_mount_namespace() -> io::Result<()> {
    use rustix::mount::MountPropagationFlags as Flags;
    // SAFETY: it takes only a number.
    checked(unsafe { libc::unshare(libc::CLONE_NEWNS) }).doing("cannot make a mount namespace")?;
    rustix::mount::mount_change("/", Flags::PRIVATE | Flags::REC).doing("cannot make a mount namespace")
}

/// Writes one line to stderr, which for process 1 is the console.
fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("torpor-guest: {message}\n").as_bytes());
}

/// Puts the step that failed in front of an error's message, and keeps its kind.
trait Doing<T> {
    fn doing(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{what}: {}", without_errno(&error)))
        })
    }
}

/// An error's message without the "(os error N)" at its end.
fn without_errno(error: &io::Error) -> String {
    error.to_string().split(" (os error").next().unwrap_or_default().into()
}

/// Turns the -1 of a failed C call into the error in `errno`.
fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
