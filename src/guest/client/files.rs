//! A conversation with `torpor-guest files`. Every answer is bounded in size and in time.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};

use super::session::broke_protocol;
use super::{Guest, hung_up, tame, unexpected};
use crate::guest::wire::{
    self, FileEntry, FileReply, FileRequest, Find, LARGEST_PIECE, LONGEST_LIST, Observed, Request, Want,
};
use crate::model::{AGENT_PATH, Command, Error, Output, Result};

/// No entry is longer, even with every byte of its path escaped.
const LONGEST_ENTRY: usize = 64 << 10;
/// The request timeout is multiplied by this, because hashing a large file or walking a large tree
/// produces no output for a while.
const TIMEOUT_FACTOR: u32 = 10;
const LONGEST_CONVERSATION: Duration = Duration::from_secs(3600);
const MOST_TOOL_OUTPUT: usize = 1 << 20;

pub struct ToolOutput {
    pub status: i32,
    pub stdout: Vec<u8>,
    /// It is shortened and escaped, and so is safe to show.
    pub stderr: String,
}

pub struct Files {
    guest: Guest,
    command: Command,
    buffer: BytesMut,
    stderr: Vec<u8>,
    started: Instant,
}

/// A file as it was read.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Found {
    pub entry: FileEntry,
    pub digest: Option<String>,
    /// The content is absent if the file was larger than was wanted.
    pub content: Option<Vec<u8>>,
}

/// A part of a file's content.
pub enum Piece<'a> {
    Data(&'a [u8]),
    /// This many zeros.
    Hole(u64),
}

impl Piece<'_> {
    pub fn length(&self) -> u64 {
        match self {
            Self::Data(bytes) => bytes.len() as u64,
            Self::Hole(length) => *length,
        }
    }
}

/// A part of the answer to `FileRequest::Changes`.
pub enum Change {
    Replaced(String),
    Entry(FileEntry),
}

impl Guest {
    /// Whether the agent knows `Files::observe`. Its kernel may still lack what that needs.
    pub fn can_observe(&self) -> bool {
        self.has_capability(wire::CAN_OBSERVE)
    }

    /// Starts a command of Torpor's own, as root and with a stdin. `purpose` is one word that says what it
    /// is for. The agent closes its stdin when the session ends, so it cannot wait for input for ever.
    pub async fn spawn_tool(&self, purpose: &str, argv: Vec<String>) -> Result<Command> {
        let spawn = wire::Spawn {
            argv,
            cwd: Some("/".into()),
            internal: true,
            takes_input: true,
            // The agent knows its own tools by their first listed word.
            listed: Some(vec![AGENT_PATH.into(), purpose.into()]),
            ..wire::Spawn::default()
        };
        self.start(Request::Spawn(spawn)).await
    }

    /// Runs a quick command of Torpor's own to its end.
    pub async fn run_tool(&self, purpose: &str, argv: Vec<String>) -> Result<ToolOutput> {
        let mut command = self.spawn_tool(purpose, argv).await?;
        let collect = async {
            let mut stdout = Vec::new();
            let mut stderr = Vec::new();
            while stdout.len() + stderr.len() <= MOST_TOOL_OUTPUT {
                match command.output.recv().await {
                    Some(Output::Stdout(bytes)) => stdout.extend(bytes),
                    Some(Output::Stderr(bytes)) => stderr.extend(bytes),
                    Some(Output::Exit(status)) => {
                        let stderr = tame(String::from_utf8_lossy(&stderr).trim());
                        return Ok(ToolOutput { status, stdout, stderr });
                    }
                    Some(Output::Lost(reason)) => return Err(reason),
                    None => return Err(hung_up()),
                }
            }
            Err(broke_protocol("endless output"))
        };
        self.with_timeout(self.0.request_timeout, collect).await?
    }

    /// Starts `torpor-guest files` as root. Relative paths start where a command with this `cwd` does.
    pub async fn files(&self, cwd: Option<String>) -> Result<Files> {
        let argv = vec![AGENT_PATH.into(), "files".into()];
        let spawn = wire::Spawn { argv, cwd, internal: true, takes_input: true, ..wire::Spawn::default() };
        let command = self.start(Request::Spawn(spawn)).await?;
        Ok(Files {
            guest: self.clone(),
            command,
            buffer: BytesMut::new(),
            stderr: Vec::new(),
            started: Instant::now(),
        })
    }
}

impl Files {
    /// Whether the agent knows `FileRequest::Changes`.
    pub fn has_journal(&self) -> bool {
        self.guest.has_capability(wire::HAS_JOURNAL)
    }

    /// Whether the agent knows `FileRequest::PutSparse`.
    pub fn puts_sparse(&self) -> bool {
        self.guest.has_capability(wire::PUTS_SPARSE)
    }

    pub async fn send(&mut self, request: &FileRequest) -> Result<()> {
        let mut line = wire::json(request);
        line.push(b'\n');
        self.send_bytes(line.into()).await
    }

    pub async fn send_bytes(&mut self, bytes: Bytes) -> Result<()> {
        match self.guest.with_timeout(self.timeout(), self.command.stdin.send(bytes)).await? {
            Ok(()) => Ok(()),
            // The command has ended, and its output says why.
            Err(_) => self.fill().await.and(Err(unexpected())),
        }
    }

    fn timeout(&self) -> Duration {
        self.guest.0.request_timeout.saturating_mul(TIMEOUT_FACTOR)
    }

    /// Waits for more output and adds it to the buffer.
    async fn fill(&mut self) -> Result<()> {
        while self.started.elapsed() < LONGEST_CONVERSATION {
            match self.guest.with_timeout(self.timeout(), self.command.output.recv()).await? {
                Some(Output::Stdout(bytes)) => {
                    self.buffer.extend_from_slice(&bytes);
                    return Ok(());
                }
                Some(Output::Stderr(bytes)) if self.stderr.len() < LONGEST_ENTRY => self.stderr.extend(bytes),
                Some(Output::Stderr(_)) => return Err(unexpected()),
                Some(Output::Exit(status)) => {
                    return Err(Error::failed(match String::from_utf8_lossy(&self.stderr).trim() {
                        "" => format!("the guest's file reader ended with status {status}"),
                        words => tame(words.trim_start_matches("torpor-guest: ")),
                    }));
                }
                Some(Output::Lost(reason)) => return Err(reason),
                None => return Err(hung_up()),
            }
        }
        Err(Error::failed("the guest took more than an hour over its files"))
    }

    async fn reply(&mut self, longest: usize) -> Result<FileReply> {
        let mut searched = 0;
        loop {
            let end = self.buffer[searched..]
                .iter()
                .position(|&byte| byte == b'\n')
                .map(|offset| searched + offset);
            if end.unwrap_or(self.buffer.len()) > longest {
                return Err(broke_protocol("an endless line"));
            }
            if let Some(end) = end {
                return serde_json::from_slice(&self.buffer.split_to(end + 1)).map_err(|_| unexpected());
            }
            searched = self.buffer.len();
            self.fill().await?;
        }
    }

    /// Sends a request whose only answer is that it is done.
    pub async fn ask(&mut self, request: &FileRequest) -> Result<()> {
        self.send(request).await?;
        match self.entry().await? {
            None => Ok(()),
            Some(_) => Err(unexpected()),
        }
    }

    /// The next entry of a list or a read. None at the list's end, and for an absent file.
    pub async fn entry(&mut self) -> Result<Option<FileEntry>> {
        match self.reply(LONGEST_ENTRY).await? {
            FileReply::Entry(entry) => Ok(Some(entry)),
            FileReply::Done | FileReply::Absent => Ok(None),
            _ => Err(unexpected()),
        }
    }

    /// The next part of the answer to `FileRequest::Changes`, or `None` at its end.
    pub async fn change(&mut self) -> Result<Option<Change>> {
        match self.reply(LONGEST_ENTRY).await? {
            FileReply::Replaced(path) => Ok(Some(Change::Replaced(path))),
            FileReply::Entry(entry) => Ok(Some(Change::Entry(entry))),
            FileReply::Done => Ok(None),
            _ => Err(unexpected()),
        }
    }

    /// Asks for all of each file. The answers are read with `entry` and `sparse_content`.
    pub async fn request_whole(&mut self, paths: impl Iterator<Item = String>) -> Result<()> {
        let paths = paths.map(|path| (path, Find::Exact)).collect();
        let want = Want { content: u64::MAX, total: u64::MAX, ..Want::default() };
        self.send(&FileRequest::Read { paths, want, sparse: true }).await
    }

    /// Hands over the content of the entry that was just read, and returns its digest.
    pub async fn content(&mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<Option<String>> {
        self.sparse_content(|piece| match piece {
            Piece::Data(bytes) => take(bytes),
            Piece::Hole(_) => Err(unexpected()),
        })
        .await
    }

    /// Like `content`, for a read that allowed holes.
    pub async fn sparse_content(
        &mut self,
        mut take: impl FnMut(Piece) -> Result<()>,
    ) -> Result<Option<String>> {
        loop {
            match self.reply(LONGEST_ENTRY).await? {
                FileReply::Piece(length @ 1..=LARGEST_PIECE) => {
                    while self.buffer.len() < length {
                        self.fill().await?;
                    }
                    take(Piece::Data(&self.buffer.split_to(length)))?;
                }
                FileReply::Hole(length @ 1..) => take(Piece::Hole(length))?,
                FileReply::Read(digest) if digest.as_ref().is_none_or(|hex| hex.len() == 64) => {
                    return Ok(digest);
                }
                _ => return Err(unexpected()),
            }
        }
    }

    /// Reads files, and returns one answer for each path, in order.
    pub async fn read(&mut self, paths: &[(String, Find)], want: Want) -> Result<Vec<Option<Found>>> {
        self.send(&FileRequest::Read { paths: paths.to_vec(), want, sparse: false }).await?;
        let mut all = Vec::new();
        let mut left = want.total;
        while all.len() < paths.len() {
            let Some(entry) = self.entry().await? else {
                all.push(None);
                continue;
            };
            let mut content = Vec::new();
            let take = |piece: &[u8]| {
                left =
                    left.checked_sub(piece.len() as u64).ok_or_else(|| broke_protocol("too much content"))?;
                content.extend_from_slice(piece);
                Ok(())
            };
            let digest = self.content(take).await?;
            let was_withheld = content.is_empty() && entry.size > 0;
            let content = if was_withheld { None } else { Some(content) };
            all.push(Some(Found { entry, digest, content }));
        }
        Ok(all)
    }

    /// At most `limit` paths that may have changed since `FileRequest::Mark`, and how many more there are.
    pub async fn touched(&mut self, limit: usize) -> Result<(Vec<String>, u64)> {
        self.send(&FileRequest::Compare { limit }).await?;
        match self.reply(LONGEST_LIST).await? {
            FileReply::Touched { paths, more } if paths.len() <= limit => Ok((paths, more)),
            _ => Err(unexpected()),
        }
    }

    /// Starts watching what the guest's processes run and read. The next request ends the watching.
    ///
    /// If the kernel cannot do it, this fails and the conversation goes on.
    pub async fn observe(&mut self) -> Result<()> {
        self.send(&FileRequest::Observe).await?;
        match self.reply(LONGEST_ENTRY).await? {
            FileReply::Done => Ok(()),
            FileReply::Unsupported(why) => Err(Error::failed(tame(&why))),
            _ => Err(unexpected()),
        }
    }

    /// Stops watching, and returns what was seen since `observe`.
    pub async fn observed(&mut self) -> Result<Observed> {
        self.send(&FileRequest::Observed).await?;
        match self.reply(LONGEST_LIST).await? {
            FileReply::Observed(observed) if is_well_formed(&observed) => Ok(observed),
            _ => Err(unexpected()),
        }
    }
}

fn is_well_formed(observed: &Observed) -> bool {
    let mut seen = HashSet::new();
    let mut paths = observed.programs.iter().chain(&observed.code).chain(&observed.data);
    observed.programs.len() + observed.code.len() <= wire::MOST_OBSERVED_CODE
        && observed.data.len() <= wire::MOST_OBSERVED_DATA
        && paths.all(|path| path.starts_with('/') && path.len() <= LONGEST_ENTRY && seen.insert(path))
}
