//! What an action does. Its directory, user, work and input are rated, hashed, bound and run as one value.

use serde::{Deserialize, Serialize};

use super::secrets::{Exact, Redacted, Redactor};
use crate::host::digest::Digest;
use crate::model::{ActionId, HttpRequest, SnapshotId, text};

/// Where an action's input waits in the guest. It is put there whole before the command starts, so that a
/// sleep or a restart cannot cut it short.
pub const INPUT_DIRECTORY: &str = "/.torpor/input";
/// Shell lines are rated as bash would read them, so they run in bash if the image has it.
const IN_BASH_OR_SH: &str = r#"command -v bash > /dev/null && exec bash -c "$0"; exec sh -c "$0""#;
const WITH_STDIN: &str = r#"exec "$@" < "$0""#;
const WRITE: &str = r#"mkdir -p "${0%/*}/" && cat > "$0""#;
const APPEND: &str = r#"mkdir -p "${0%/*}/" && cat >> "$0""#;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    /// An absolute path. Only the records of the first release leave it to the image.
    pub cwd: Option<Exact>,
    /// The image's user.
    #[serde(default)]
    pub user: Option<String>,
    pub work: Work,
    #[serde(default)]
    pub input: Option<Input>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Command(CommandLine),
    WriteFile(FileWrite),
    RestoreWorkspace(SnapshotId),
    /// An HTTP request that the host holds. The subject's input is its body.
    Request(ExactRequest),
    /// A connection to `HOST:PORT`, which no egress rule allows.
    Connect(String),
}

/// A request that may hold a secret, in its URL, its headers or its body.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ExactRequest(Box<HttpRequest>);

impl ExactRequest {
    pub fn new(request: HttpRequest) -> Self {
        Self(Box::new(request))
    }

    pub fn expose(&self) -> &HttpRequest {
        &self.0
    }

    pub fn redacted(&self, redactor: &Redactor) -> HttpRequest {
        let mut request = HttpRequest::clone(&self.0);
        let mut hidden_bytes = 0;
        for text in [&mut request.url, &mut request.body].into_iter().chain(request.headers.values_mut()) {
            let redacted = redactor.text(text);
            hidden_bytes += redacted.hidden_bytes();
            *text = redacted.into();
        }
        HttpRequest { hidden_bytes, ..request }
    }
}

impl std::fmt::Debug for ExactRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ExactRequest({})", self.0.method)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub enum CommandLine {
    Shell(Exact),
    Argv(Vec<Exact>),
}

/// Puts the subject's input in a file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileWrite {
    /// An absolute path.
    pub path: Exact,
    pub append: bool,
    /// The digest that the file must still have.
    pub replaces: Option<Digest>,
}

/// A command's stdin, or a file's content. The bytes are kept apart from the record.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub digest: Digest,
    pub size: u64,
}

impl Input {
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(bytes), size: bytes.len() as u64 }
    }
}

/// One word that is more than a program's name is a shell line, and anything else is an argument list.
pub fn is_shell_line(command: &[String]) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,+@".contains(c);
    matches!(command, [line] if !line.chars().all(is_plain))
}

impl From<Vec<String>> for CommandLine {
    fn from(words: Vec<String>) -> Self {
        match words.as_slice() {
            [line] if is_shell_line(&words) => Self::Shell(Exact::new(line)),
            _ => Self::Argv(words.into_iter().map(Exact::new).collect()),
        }
    }
}

impl From<CommandLine> for Vec<String> {
    fn from(command: CommandLine) -> Self {
        command.words()
    }
}

impl CommandLine {
    /// Returns the command's words as the caller gave them.
    pub fn words(&self) -> Vec<String> {
        match self {
            Self::Shell(line) => vec![line.expose().into()],
            Self::Argv(words) => words.iter().map(|word| word.expose().into()).collect(),
        }
    }

    fn argv(&self) -> Vec<String> {
        match self {
            Self::Shell(line) => ["sh", "-c", IN_BASH_OR_SH, line.expose()].map(String::from).into(),
            Self::Argv(_) => self.words(),
        }
    }

    pub fn redacted(&self, redactor: &Redactor) -> Redacted {
        match self {
            Self::Shell(line) => redactor.shell_line(line.expose()),
            Self::Argv(_) => redactor.words(&self.words()),
        }
    }
}

impl Work {
    /// The command that stands for this work wherever it is shown.
    pub fn as_command(&self) -> CommandLine {
        let words = match self {
            Self::Command(command) => return command.clone(),
            Self::WriteFile(FileWrite { path, append: false, .. }) => vec!["write_file", path.expose()],
            Self::WriteFile(FileWrite { path, append: true, .. }) => {
                vec!["write_file", "--append", path.expose()]
            }
            Self::RestoreWorkspace(id) => vec!["torpor-guest", "restore-workspace", id.as_str()],
            Self::Request(request) => return CommandLine::Shell(Exact::new(request.expose().line())),
            Self::Connect(to) => return CommandLine::Shell(Exact::new(format!("CONNECT {to}"))),
        };
        CommandLine::Argv(words.into_iter().map(Exact::new).collect())
    }

    /// The shell line that a decider reads.
    pub fn line(&self) -> Exact {
        match self.as_command() {
            CommandLine::Shell(line) => line,
            words => Exact::new(text::shell_line(&words.words())),
        }
    }

    /// Equal for equal work, wherever it runs. It is kept for years, so only one byte of what it hashes
    /// depends on a secret. It ignores credentials, because it must not change when a new one is handed out.
    pub fn command_digest(&self) -> Digest {
        let words = match self.as_command() {
            CommandLine::Shell(line) => ["sh", "-c", line.expose()].map(String::from).into(),
            words => words.words(),
        };
        let exact = Digest::of(text::shell_line(&words).as_bytes());
        Digest::of(&[Redactor::default().words(&words).as_str().as_bytes(), &exact.0[..1]].concat())
    }
}

impl Subject {
    pub fn cwd(&self) -> Option<String> {
        self.cwd.as_ref().map(|cwd| cwd.expose().into())
    }

    /// Equal subjects have equal digests. Like the command's digest, it holds too little of the input to reveal it.
    pub fn digest(&self) -> Digest {
        let input = self.input.map(|input| (input.size, input.digest.0[0], input.digest.0[1]));
        let parts = (self.work.command_digest(), &self.cwd, &self.user, input);
        Digest::of(&serde_json::to_vec(&parts).unwrap_or_default())
    }

    /// What the guest executes. The other kinds of work are carried out by the host, and have nothing.
    pub fn argv(&self, action: &ActionId) -> Vec<String> {
        let argv = match &self.work {
            Work::Command(command) => command.argv(),
            Work::WriteFile(write) => {
                let script = if write.append { APPEND } else { WRITE };
                ["sh", "-c", script, write.path.expose()].map(String::from).into()
            }
            Work::RestoreWorkspace(_) | Work::Request(_) | Work::Connect(_) => return Vec::new(),
        };
        if self.input.is_none() {
            return argv;
        }
        let with_stdin = ["sh", "-c", WITH_STDIN, &format!("{INPUT_DIRECTORY}/{action}")].map(String::from);
        with_stdin.into_iter().chain(argv).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(cwd: &str, user: &str, line: &str, input: &str) -> Subject {
        Subject {
            cwd: Some(Exact::new(cwd)),
            user: Some(user.into()),
            work: Work::Command(vec![line.to_owned()].into()),
            input: Some(Input::of(input.as_bytes())),
        }
    }

    #[test]
    fn each_part_of_a_subject_changes_its_digest() {
        let digest = subject("/workspace", "root", "cat > a", "x").digest();
        assert_eq!(subject("/workspace", "root", "cat > a", "x").digest(), digest);
        for other in [
            subject("/etc", "root", "cat > a", "x"),
            subject("/workspace", "app", "cat > a", "x"),
            subject("/workspace", "root", "cat > b", "x"),
            subject("/workspace", "root", "cat > a", "y"),
        ] {
            assert_ne!(other.digest(), digest);
        }
    }

    #[test]
    fn the_first_releases_work_is_still_read() {
        let stored: Subject =
            serde_json::from_str(r#"{"work": {"command": ["rm -r a"]}, "cwd": null}"#).unwrap();
        assert_eq!(stored.work, Work::Command(CommandLine::Shell(Exact::new("rm -r a"))));
        assert_eq!(stored.work.command_digest(), {
            let line = b"sh -c 'rm -r a'";
            Digest::of(&[line, &Digest::of(line).0[..1]].concat())
        });
    }
}
