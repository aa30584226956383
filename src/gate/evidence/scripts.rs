//! The code that an action names, runs or loads, as an approver reads it.

use std::collections::HashSet;

use crate::gate::secrets::Redactor;
use crate::guest::{FileKind, Found};
use crate::model::units::Size;
use crate::model::{Script, ScriptKind};

pub const LONGEST_SCRIPT: usize = 256 << 10;
/// A script up to this size can be opened on request.
pub const LARGEST_FETCHED_SCRIPT: u64 = 16 << 20;
const PROGRAM_DIRECTORIES: [&str; 5] = ["/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/usr/libexec/"];
const ALL_SCRIPTS: usize = 1 << 20;
const INSTALLED_DIRECTORIES: [&str; 5] =
    ["/usr/lib/", "/usr/share/", "/usr/local/lib/", "/usr/local/share/", "/lib/"];
const PACKAGE_DIRECTORIES: [&str; 3] = ["/site-packages/", "/dist-packages/", "/node_modules/"];
const COMPILED_ENDINGS: [&str; 6] = [".pyc", ".so", ".node", ".jar", ".class", ".cache"];
const ELF_MAGIC: &[u8] = b"\x7fELF";

/// Whether a file belongs to an installed package. A program loads hundreds of those, which would bury
/// the project's own code.
pub fn is_library(path: &str) -> bool {
    INSTALLED_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
        || PACKAGE_DIRECTORIES.iter().any(|directory| path.contains(directory))
}

/// Collects scripts with their exact text, each once, within the room that all of them have.
pub struct Scripts {
    scripts: Vec<Script>,
    seen: HashSet<(String, Option<String>)>,
    room: usize,
}

impl Default for Scripts {
    fn default() -> Self {
        Self { scripts: Vec::new(), seen: HashSet::new(), room: ALL_SCRIPTS }
    }
}

impl Scripts {
    pub fn add_input(&mut self, name: &str, bytes: &[u8], digest: String) {
        let mut script =
            Script { path: name.into(), kind: ScriptKind::Input, digest: Some(digest), ..Script::default() };
        self.add_text(&mut script, bytes);
        self.scripts.push(script);
    }

    /// A file whose content was not read is taken for a library if it lies among them.
    pub fn add_file(&mut self, path: &str, found: Option<&Found>, ran: bool) {
        let path = found.map_or(path, |found| &found.entry.path);
        let digest = found.and_then(|found| found.digest.clone());
        if !self.seen.insert((path.into(), digest.clone())) {
            if ran
                && let Some(script) =
                    self.scripts.iter_mut().find(|script| script.path == path && script.digest == digest)
            {
                script.ran = true;
            }
            return;
        }
        let mut script = Script { path: path.into(), ran, digest, ..Script::default() };
        match found {
            None => {}
            Some(found) if is_compiled(found) => script.kind = ScriptKind::Binary,
            Some(Found { entry, .. }) if entry.kind != FileKind::File => {
                script.missing = Some("it is not a regular file".into());
            }
            Some(Found { content: Some(content), .. }) => self.add_text(&mut script, content),
            Some(_) if is_library(path) => script.kind = ScriptKind::Library,
            Some(Found { entry, .. }) => {
                script.missing =
                    Some(format!("it has {}, which is too large to show here", Size(entry.size)));
            }
        }
        self.scripts.push(script);
    }

    fn add_text(&mut self, script: &mut Script, bytes: &[u8]) {
        let shown = bytes.len().min(LONGEST_SCRIPT).min(self.room);
        self.room -= shown;
        script.text = Some(String::from_utf8_lossy(&bytes[..shown]).into_owned());
        if shown < bytes.len() {
            script.missing = Some(format!("its last {} are not shown", Size((bytes.len() - shown) as u64)));
        }
    }

    pub fn into_exact(self) -> Vec<Script> {
        self.scripts
    }
}

/// A file that was too large to read is taken to be compiled if it is among the distribution's programs, or
/// if it is among any programs and is larger than a script that could be shown.
pub fn is_compiled(found: &Found) -> bool {
    let path = &found.entry.path;
    match &found.content {
        Some(content) => content.starts_with(ELF_MAGIC) || (content.contains(&0) && has_compiled_name(path)),
        None => {
            has_compiled_name(path)
                || PROGRAM_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
                || (path.contains("bin/") && found.entry.size > LARGEST_FETCHED_SCRIPT)
        }
    }
}

fn has_compiled_name(path: &str) -> bool {
    path.contains(".so.") || COMPILED_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

/// The form of a script that is kept, and that anyone may see.
pub fn redacted(script: &Script, redactor: &Redactor) -> Script {
    let mut kept = Script { path: redactor.text(&script.path).into(), ..script.clone() };
    if script.kind == ScriptKind::Input {
        // Input may be nothing but a secret, which no pattern would know and its digest would give away.
        kept.hidden_bytes = script.text.as_ref().map_or(0, |text| text.len() as u64);
        kept.digest = None;
        kept.text = None;
    } else if let Some(text) = &script.text {
        // The cut may have split a secret.
        let end = if script.missing.is_some() { text.rfind('\n').unwrap_or(0) } else { text.len() };
        let text = redactor.text(&text[..end]);
        kept.hidden_bytes = text.hidden_bytes();
        kept.text = Some(text.into());
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guest::FileEntry;

    fn script(path: &str, size: u64, content: Option<&[u8]>) -> Script {
        let entry = FileEntry { path: path.into(), size, ..FileEntry::default() };
        let mut scripts = Scripts::default();
        scripts.add_file(path, Some(&Found { entry, digest: None, content: content.map(Vec::from) }), true);
        scripts.into_exact().remove(0)
    }

    #[test]
    fn a_script_with_a_nul_is_shown_and_a_compiled_program_is_not() {
        assert_eq!(script("/workspace/a.sh", 6, Some(b"#\0\nrm\n")).text.as_deref(), Some("#\0\nrm\n"));
        assert_eq!(script("/workspace/a", 5, Some(b"\x7fELF\0")).kind, ScriptKind::Binary);
    }

    #[test]
    fn a_script_that_is_not_shown_says_so_unless_it_is_a_library() {
        assert!(script("/workspace/a.sh", 1 << 20, None).missing.is_some());
        assert!(script("/usr/local/bin/deploy", 1 << 20, None).missing.is_some());
        let library = script("/usr/lib/python3/os.py", 100, None);
        assert_eq!((library.kind, library.missing), (ScriptKind::Library, None));
    }
}
