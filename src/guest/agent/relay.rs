//! Passes a command line to the host, which can so add verbs that old agents never heard of.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

use crate::listeners::CONTROL_SOCKET;
use crate::{Doing, say, wire};

const OWN_FAILURE: u8 = 125;

#[derive(Serialize)]
struct Call<'a> {
    argv: Vec<&'a str>,
    cwd: String,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    stdout: String,
    #[serde(default)]
    stderr: String,
    status: i32,
}

pub fn to_host(arguments: &[OsString]) -> ExitCode {
    match call(arguments) {
        Ok(answer) => {
            let _ = io::stdout().write_all(answer.stdout.as_bytes());
            let _ = io::stderr().write_all(answer.stderr.as_bytes());
            ExitCode::from(u8::try_from(answer.status).unwrap_or(OWN_FAILURE))
        }
        Err(error) => {
            say(error);
            ExitCode::from(OWN_FAILURE)
        }
    }
}

fn call(arguments: &[OsString]) -> io::Result<Answer> {
    let argv = arguments.iter().map(|word| word.to_str()).collect::<Option<_>>();
    let argv = argv.ok_or_else(|| io::Error::other("an argument is not UTF-8"))?;
    let cwd = std::env::current_dir().unwrap_or_default().to_string_lossy().into_owned();
    let mut line = wire::json(&Call { argv, cwd });
    line.push(b'\n');
    let mut socket = UnixStream::connect(CONTROL_SOCKET)
        .doing("this works only inside a Torpor guest: cannot reach the agent")?;
    // The host may refuse a call before it has read all of it.
    let _ = socket.write_all(&line);
    line.clear();
    // The call lasts until the host ends the stream, which lets `sleep-until` return at the wake.
    let _ = socket.read_to_end(&mut line);
    if line.last() != Some(&b'\n') {
        return Err(io::Error::other(
            "the channel to the host was reset before it answered; the request may have been carried out",
        ));
    }
    serde_json::from_slice(&line).doing("the host's answer is malformed")
}
