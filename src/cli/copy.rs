//! The verb `cp`: carries a tar stream between this host and the agent's `pack` and `unpack`.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bytes::Bytes;
use clap::Args;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::exec::Signals;
use super::{Invocation, Verb, output, progress, transfer};
use crate::host;
use crate::model::{AGENT_PATH, Command, CommandSpec, Context, Error, Output, Result, VmRef, text};

/// The most of the agent's stderr that is kept.
const MAX_COMPLAINT: usize = 1024;
/// The most that is kept of the names that the agent says it skipped.
const MAX_SKIPPED_BYTES: usize = 64 << 10;

/// Copy a file or a directory into, out of or between VMs
///
/// It copies as cp -rH does, and wakes a VM that sleeps. A path in a guest is NAME:PATH or
/// NAMESPACE/NAME:PATH. Write a local path that holds a colon as ./a:b.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor cp notes.md coder:/workspace
  torpor cp coder:/workspace/build .
  torpor cp --user root motd coder:/etc
  torpor cp coder:/workspace/src research/crawler:/workspace")]
pub struct Cp {
    /// What to copy
    #[arg(value_name = "SRC", value_hint = clap::ValueHint::AnyPath)]
    source: OsString,
    /// Its new name, or the directory to put it in
    #[arg(value_name = "DST", value_hint = clap::ValueHint::AnyPath)]
    destination: OsString,
    /// Read and write in guests as this user, by name or number, and not as the image's
    #[arg(long, short, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

#[derive(Debug, PartialEq)]
enum Place {
    Local(PathBuf),
    Guest(VmRef, String),
}

impl Place {
    fn parse(word: &OsString) -> Result<Self> {
        let lossy = word.to_string_lossy();
        if word.is_empty() {
            return Err(Error::invalid("a path is empty").hint("torpor cp --help"));
        }
        let is_vm = |vm: &str| !vm.starts_with(['.', '/']) && vm.matches('/').count() < 2;
        let Some((vm, path)) = lossy.split_once(':').filter(|(vm, _)| is_vm(vm)) else {
            return Ok(Self::Local(word.into()));
        };
        if word.to_str().is_none() {
            return Err(Error::invalid(format!("the guest path {} is not UTF-8", text::quote(path))));
        }
        let vm = vm.parse().map_err(|error: Error| {
            Error::invalid(error.message)
                .hint("NAME:PATH for a guest, or ./a:b for a local path with a colon")
        })?;
        Ok(Self::Guest(vm, if path.is_empty() { "." } else { path }.into()))
    }
}

impl Verb for Cp {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let source = Place::parse(&self.source)?;
        let destination = Place::parse(&self.destination)?;
        let what = format!("{} to {}", self.source.display(), self.destination.display());
        let agent = |verb: &str, path: &str| CommandSpec {
            argv: [AGENT_PATH, verb, path].map(String::from).into(),
            user: self.user.clone(),
            ..CommandSpec::default()
        };
        let copy = async {
            match (source, destination) {
                (Place::Local(_), Place::Local(_)) => Err(Error::invalid("neither path is in a guest")
                    .hint("NAME:PATH, as in torpor cp notes.md coder:/workspace")),
                (Place::Local(from), Place::Guest(vm, to)) => {
                    from.metadata()?;
                    upload(from, call.connect().await?.exec(&vm, &agent("unpack", &to)).await?).await
                }
                (Place::Guest(vm, from), Place::Local(to)) => {
                    download(call.connect().await?.exec(&vm, &agent("pack", &from)).await?, &from, &to).await
                }
                (Place::Guest(source, from), Place::Guest(destination, to)) => {
                    let client = call.connect().await?;
                    let pack = client.exec(&source, &agent("pack", &from)).await?;
                    let unpack = client.exec(&destination, &agent("unpack", &to)).await?;
                    between_guests(pack, unpack).await
                }
            }
        };
        let copied = progress::during(&format!("copying {what}"), copy).await;
        for path in copied.with_context(|| format!("cannot copy {what}"))? {
            output::warn(&format!("skipped {}: it is not a file, a directory or a link", path.display()));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Returns what was skipped.
async fn between_guests(pack: Command, unpack: Command) -> Result<Vec<PathBuf>> {
    let (names, mut named) = mpsc::channel::<Bytes>(4);
    let collect_names = async {
        let mut list = Vec::new();
        while let Some(bytes) = named.recv().await {
            list.extend(bytes.iter().take(MAX_SKIPPED_BYTES - list.len()));
        }
        list
    };
    let (packed, unpacked, list) = tokio::join!(
        finish(pack.output, Some(unpack.stdin)),
        finish(unpack.output, Some(names)),
        collect_names
    );
    packed.and(unpacked)?;
    Ok(String::from_utf8_lossy(&list).split_terminator('\0').map(PathBuf::from).collect())
}

/// Returns what was skipped.
async fn upload(from: PathBuf, unpack: Command) -> Result<Vec<PathBuf>> {
    let Command { stdin, output, .. } = unpack;
    let packing = host::blocking(move || {
        let mut to = BufWriter::with_capacity(64 << 10, ToGuest { stdin, has_closed: false });
        let packed = transfer::pack(&from, &mut to);
        Ok((packed, to.get_ref().has_closed))
    });
    let (packing, unpacked) = tokio::join!(packing, finish(output, None));
    // Either side's failure fails the other, so the one that went first is reported.
    match packing? {
        (Err(error), false) => Err(error),
        (packed, _) => unpacked.map(|()| packed.unwrap_or_default()),
    }
}

struct ToGuest {
    stdin: mpsc::Sender<Bytes>,
    has_closed: bool,
}

impl Write for ToGuest {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.has_closed = self.stdin.blocking_send(Bytes::copy_from_slice(bytes)).is_err();
        if self.has_closed { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns what was skipped.
async fn download(pack: Command, from: &str, to: &Path) -> Result<Vec<PathBuf>> {
    let mut signals = Signals::catch()?;
    let (feed, mut fed) = mpsc::channel::<Bytes>(4);
    let chunks =
        futures_util::stream::poll_fn(move |cx| fed.poll_recv(cx).map(|chunk| chunk.map(io::Result::Ok)));
    let mut tar = SyncIoBridge::new(StreamReader::new(chunks));
    let from = from.to_owned();
    let to = to.to_owned();
    let staging = host::blocking(move || {
        let staged = transfer::Staged::receive(&mut tar, &from, &to)?;
        // Reading on past the archive's end lets the agent's exit status arrive.
        io::copy(&mut tar, &mut io::sink())?;
        Ok(staged)
    });
    let packing = async {
        tokio::select! {
            packed = finish(pack.output, Some(feed)) => packed,
            _ = signals.next() => Err(Error::failed("interrupted")),
        }
    };
    let (packed, staged) = tokio::join!(packing, staging);
    packed.and(staged).map_err(|error| error.safe("no local file was changed"))?.commit()
}

/// Waits for the agent's exit, passing its stdout on. A reader that leaves has its own error to report.
async fn finish(mut output: mpsc::Receiver<Output>, reader: Option<mpsc::Sender<Bytes>>) -> Result<()> {
    let mut complaint = Vec::new();
    loop {
        match output.recv().await {
            Some(Output::Stdout(bytes)) => {
                if let Some(reader) = &reader
                    && reader.send(bytes).await.is_err()
                {
                    return Ok(());
                }
            }
            Some(Output::Stderr(bytes)) => {
                complaint.extend(bytes.iter().take(MAX_COMPLAINT - complaint.len()))
            }
            Some(Output::Exit(0)) => return Ok(()),
            Some(Output::Exit(status)) => {
                return Err(Error::failed(match String::from_utf8_lossy(&complaint).trim() {
                    "" => format!("the guest's side ended with status {status}"),
                    complaint => complaint.into(),
                }));
            }
            Some(Output::Lost(error)) => return Err(error),
            None => return Err(Error::unavailable("the connection to the guest closed")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_before_a_colon_means_a_guest() {
        for local in ["a", "./a:b", "../a:b", "/a:b", "a/b/c:d"] {
            assert_eq!(Place::parse(&local.into()), Ok(Place::Local(local.into())));
        }
        for (word, vm, path) in [("a:/b:c", "a", "/b:c"), ("team/a:b", "team/a", "b"), ("a:", "a", ".")] {
            assert_eq!(Place::parse(&word.into()), Ok(Place::Guest(vm.parse().unwrap(), path.into())));
        }
        for bad in ["", ":x", "a b:x"] {
            assert!(Place::parse(&bad.into()).is_err(), "{bad}");
        }
    }
}
