//! An action's long texts, in groups: scripts, diffs and output. They are borrowed and not copied, because
//! together they may be megabytes.

use super::paths::{Entry, directory_of, is_in_workspace};
use super::{boundary, count, summary};
use crate::model::units::Size;
use crate::model::*;

pub const STORED_FORM: &str = "stored form, redacted";
/// A command of more characters than this is read, and searched, as a script is.
const LONG_COMMAND: usize = 400;

#[derive(Debug)]
pub struct Group<'a> {
    /// No two groups of an action share a title.
    pub title: &'static str,
    /// Whether it is seldom read, so that a layout folds it or only names a few of its documents.
    pub is_background: bool,
    pub documents: Vec<Document<'a>>,
    /// Says what the group leaves out.
    pub missing: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DocumentKind {
    Script,
    /// Its text is not in the record, and can be fetched by its name.
    Library,
    /// Its text is a unified diff.
    Change(FileChangeKind),
    Output,
    /// Only its name is known.
    Name,
}

#[derive(Debug)]
pub struct Document<'a> {
    /// An absolute path, or a word such as `stdout`.
    pub name: &'a str,
    pub kind: DocumentKind,
    pub remarks: Vec<String>,
    /// What the reader must not miss, such as that a part of the text is left out.
    pub warnings: Vec<String>,
    pub text: &'a str,
}

impl<'a> Document<'a> {
    fn new(name: &'a str, kind: DocumentKind, text: &'a str) -> Self {
        Self { name, kind, remarks: Vec::new(), warnings: Vec::new(), text }
    }

    pub fn of_script(script: &'a Script) -> Self {
        let kind = match (script.kind, &script.text) {
            (ScriptKind::Binary, _) => DocumentKind::Name,
            (ScriptKind::Library, None) => DocumentKind::Library,
            _ => DocumentKind::Script,
        };
        let mut document = Self::new(&script.path, kind, script.text.as_deref().unwrap_or_default());
        // A record of version 0.1.0 never says that a script ran, so nothing is said of one that did not.
        let remark = match script.kind {
            ScriptKind::Input => Some("given with the command"),
            _ if script.digest.is_none() => Some("no such file"),
            _ if script.ran => Some("used by the dry run"),
            _ => None,
        };
        document.remarks.extend(remark.map(String::from));
        document.warnings.extend(missing_from(script).map(String::from));
        if script.hidden_bytes > 0 {
            document.warnings.push(format!("{} redacted", count(script.hidden_bytes, "byte")));
        }
        document
    }

    fn of_request(name: &'a str, request: &'a HttpRequest) -> Self {
        let mut document = Self::new(name, DocumentKind::Script, &request.body);
        document.remarks = vec![request.method.clone(), Size(request.body_bytes).to_string()];
        document.warnings.extend(request.missing.clone());
        if request.hidden_bytes > 0 {
            document.warnings.push(format!("{} redacted", count(request.hidden_bytes, "byte")));
        }
        document
    }

    /// Such as `modified /workspace/app.db (8 KiB to 12 KiB)`.
    pub fn heading(&self) -> String {
        let mut heading = match self.kind {
            DocumentKind::Change(change) => format!("{change} {}", self.name),
            _ => self.name.to_owned(),
        };
        if !self.remarks.is_empty() {
            heading += &format!(" ({})", self.remarks.join("; "));
        }
        heading
    }
}

/// Scripts come first, and what is seldom read comes last. Every group has something to show.
pub fn documents(action: &Action) -> Vec<Group<'_>> {
    let evidence = action.evidence.as_ref();
    let mut groups = vec![group("scripts", scripts(action))];
    let long = action.request.iter().filter(|request| boundary::is_cut_short(request));
    groups.push(group(
        "whole body",
        long.map(|request| Document::of_request(HttpRequest::BODY_NAME, request)).collect(),
    ));
    groups
        .extend(evidence.and_then(|evidence| evidence.drift.as_ref()).map(|drift| changed("drifted", drift)));
    groups.extend(action.changes.iter().map(|changes| changed("changed", changes)));
    groups.push(group("output", output(action)));
    if let Some(undo) = &action.compensation {
        groups.push(group("undo output", streams(&undo.stdout, &undo.stderr, 0)));
    }
    if let Some(evidence) = evidence {
        let dry_run = &evidence.dry_run;
        let requests = dry_run.requests.iter().map(|request| Document::of_request(&request.url, request));
        groups.push(group("would send", requests.collect()));
        groups.push(changed("dry run changed", &dry_run.changes));
        groups
            .push(group("dry run output", streams(&dry_run.stdout, &dry_run.stderr, dry_run.dropped_bytes)));
        groups.push(background("connections", names(&dry_run.connections)));
        groups.push(background("compiled", code_of_kind(action, ScriptKind::Binary)));
        groups.push(background("libraries", code_of_kind(action, ScriptKind::Library)));
        let more = evidence.more_files_read;
        let missing = (more > 0).then(|| format!("{} not listed", count(more, "more file")));
        groups.push(Group { missing, ..background("files read", names(&evidence.files_read)) });
    }
    groups.extend(
        action.changes.iter().map(|changes| background("not changed", names(&changes.only_predicted))),
    );
    groups.retain(|group| !group.documents.is_empty() || group.missing.is_some());
    groups
}

pub fn scripts_of(action: &Action) -> &[Script] {
    action.evidence.as_ref().map_or(&[], |evidence| &evidence.scripts)
}

/// What is missing from a script's text. Version 0.1.0 left a text out without saying why.
pub fn missing_from(script: &Script) -> Option<&str> {
    let is_left_out = script.kind == ScriptKind::Script && script.digest.is_some() && script.text.is_none();
    script.missing.as_deref().or(is_left_out.then_some("not shown: it is not text, or is too large"))
}

fn group<'a>(title: &'static str, documents: Vec<Document<'a>>) -> Group<'a> {
    Group { title, is_background: false, documents, missing: None }
}

fn background<'a>(title: &'static str, documents: Vec<Document<'a>>) -> Group<'a> {
    Group { is_background: true, ..group(title, documents) }
}

fn names(names: &[String]) -> Vec<Document<'_>> {
    names.iter().map(|name| Document::new(name, DocumentKind::Name, "")).collect()
}

fn code_of_kind(action: &Action, kind: ScriptKind) -> Vec<Document<'_>> {
    scripts_of(action).iter().filter(|script| script.kind == kind).map(Document::of_script).collect()
}

fn scripts(action: &Action) -> Vec<Document<'_>> {
    let mut documents = Vec::new();
    if action.command.trim_end().contains('\n') || action.command.chars().nth(LONG_COMMAND).is_some() {
        documents.push(Document::new("the command", DocumentKind::Script, &action.command));
    }
    documents.extend(code_of_kind(action, ScriptKind::Script));
    documents.extend(code_of_kind(action, ScriptKind::Input));
    documents
}

fn output(action: &Action) -> Vec<Document<'_>> {
    let mut documents = streams(&action.stdout, &action.stderr, action.dropped_bytes);
    for document in &mut documents {
        if action.request.is_some() {
            document.name = "the server's reply";
        }
        if action.state == ActionState::Running {
            document.remarks.push("so far".into());
        }
        if action.output_redacted {
            document.remarks.push(STORED_FORM.into());
        }
    }
    documents
}

fn streams<'a>(stdout: &'a str, stderr: &'a str, dropped_bytes: u64) -> Vec<Document<'a>> {
    let mut documents = Vec::new();
    for (name, text) in [("stdout", stdout), ("stderr", stderr)] {
        if !text.is_empty() {
            documents.push(Document::new(name, DocumentKind::Output, text));
        }
    }
    if let Some(first) = documents.first_mut()
        && dropped_bytes > 0
    {
        first.warnings.push(format!("the first {} of the output was not kept", Size(dropped_bytes)));
    }
    documents
}

/// The summary's order of changes, the worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Concern {
    Deletion,
    Loss,
    Permissions,
    Outside,
    Ordinary,
}

impl Concern {
    fn of(entry: &Entry, has_losses: bool, changes_permissions: bool) -> Self {
        if entry.change == FileChangeKind::Deleted {
            Self::Deletion
        } else if has_losses {
            Self::Loss
        } else if changes_permissions {
            Self::Permissions
        } else if !is_in_workspace(entry.path) {
            Self::Outside
        } else {
            Self::Ordinary
        }
    }
}

fn changed<'a>(title: &'static str, changes: &'a FileChanges) -> Group<'a> {
    const UNPREDICTED: &str = "the dry run did not predict this";
    let order = |entry: Entry<'a>, concern| (concern, entry.weight(), directory_of(entry.path), entry.change);
    let mut ordered = Vec::new();
    for file in &changes.files {
        let diff = file.diff.as_deref().unwrap_or_default();
        let mut document = Document::new(&file.path, DocumentKind::Change(file.change), diff);
        if !file.detail.is_empty() {
            document.remarks.push(file.detail.clone());
        }
        document.remarks.extend(file.permissions.iter().filter(|how| !file.detail.contains(*how)).cloned());
        document.warnings.extend(file.unpredicted.then(|| UNPREDICTED.to_owned()));
        document.warnings.extend(file.missing.clone());
        document.warnings.extend(file.losses.iter().map(|loss| format!("loses {loss}")));
        let entry = Entry::of_file(file);
        let concern = Concern::of(&entry, !file.losses.is_empty(), summary::permissions_of(file).is_some());
        ordered.push((order(entry, concern), document));
    }
    for directory in &changes.directories {
        let mut document = Document::new(&directory.path, DocumentKind::Change(directory.change), "");
        document.remarks.push(format!("{} under it, not listed one by one", count(directory.count, "file")));
        if directory.permissions > 0 {
            document.remarks.push(format!("{} with another mode or owner", directory.permissions));
        }
        document.warnings.extend(directory.unpredicted.then(|| UNPREDICTED.to_owned()));
        let entry = Entry::of_directory(directory);
        let concern = Concern::of(&entry, false, directory.permissions > 0);
        ordered.push((order(entry, concern), document));
    }
    ordered.sort_by_key(|(order, _)| *order);

    let mut gaps = Vec::new();
    if let unlisted @ 1.. = summary::unaccounted(changes) {
        gaps.push(format!("{} not listed", count(unlisted, "more file")));
    }
    gaps.extend(changes.incomplete.iter().map(|why| format!("the list is incomplete: {why}")));
    let missing = (!gaps.is_empty()).then(|| gaps.join("; "));
    Group { missing, ..group(title, ordered.into_iter().map(|(_, document)| document).collect()) }
}
