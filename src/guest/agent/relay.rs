//! Passes a command line to the host, so that the host can add verbs that older agents do not know.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

use crate::listeners::CONTROL_SOCKET;
use crate::{Doing, say, wire};

const OWN_FAILURE: u8 = 125;
const RETRY_AFTER: std::time::Duration = std::time::Duration::from_millis(500);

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
    /// The arguments of a call to make next. That call is safe to repeat, so it is retried after a sleep
    /// or a restart.
    #[serde(default)]
    again: Vec<String>,
}

pub fn to_host(arguments: &[OsString]) -> ExitCode {
    let mut outcome = call(arguments);
    loop {
        let answer = match outcome {
            Ok(answer) => answer,
            Err(error) => {
                say(error);
                return ExitCode::from(OWN_FAILURE);
            }
        };
        let _ = io::stdout().write_all(answer.stdout.as_bytes());
        let _ = io::stderr().write_all(answer.stderr.as_bytes());
        if answer.again.is_empty() {
            return ExitCode::from(u8::try_from(answer.status).unwrap_or(OWN_FAILURE));
        }
        let arguments = Vec::from_iter(answer.again.into_iter().map(OsString::from));
        outcome = call(&arguments);
        while outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset) {
            std::thread::sleep(RETRY_AFTER);
            outcome = call(&arguments);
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
        return Err(io::Error::new(
            io::ErrorKind::ConnectionReset,
            "the channel to the host was reset before it answered; the request may have been carried out",
        ));
    }
    serde_json::from_slice(&line).doing("the host's answer is malformed")
}
