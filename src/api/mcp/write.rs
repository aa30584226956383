//! The tools that change one file. Each write is an action, so the gate rates, shows and records it.

use rmcp::model::CallToolResult;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Call, Effect, Session};
use crate::host::digest::Digest;
use crate::model::*;

/// The most that the API gives in one read.
const READ_AT_ONCE: u32 = 1 << 20;

/// Write a file exactly, making its directories, through the risk gate. One call takes up to 64 MiB.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
    /// Absolute, or from the directory that commands start in, which is usually /workspace.
    path: String,
    content: String,
    /// Of the content. By default utf-8.
    #[serde(default)]
    encoding: Encoding,
    /// Add to the file's end, in place of replacing it.
    #[serde(default)]
    append: bool,
    /// Why you want it.
    reason: Option<String>,
    /// Makes a retry safe: a repeated key returns the first action.
    key: Option<String>,
}

impl Call for WriteFile {
    const NAME: &str = "write_file";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let Self { vm, path, content, encoding, append, reason, key } = self;
        let content =
            Content::of(&encoding.decode(content)?).map_err(|error| error.safe("nothing was written"))?;
        let write_file = Some(WriteRequest { path, content, append, replaces: None });
        session.act(&vm, &ActRequest { write_file, reason, key, ..ActRequest::default() }, None).await
    }
}

/// Replace some exact text in a file, through the risk gate. The rest of the file stays byte for byte.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
    /// Absolute, or from the directory that commands start in, which is usually /workspace.
    path: String,
    /// It must be in the file exactly once, unless replace_all is set.
    old_text: String,
    new_text: String,
    #[serde(default)]
    replace_all: bool,
    /// Why you want it.
    reason: Option<String>,
}

impl Call for EditFile {
    const NAME: &str = "edit_file";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let old = read_whole(&session, &session.vm(&self.vm)?, &self.path).await?;
        let edited =
            replace(&old, &self.old_text, &self.new_text, self.replace_all).and_then(|new| Content::of(&new));
        let content = edited.map_err(|error| {
            error.context(format!("cannot edit {}", text::quote(&self.path))).safe("nothing was written")
        })?;
        let replaces = Some(Digest::of(&old).into());
        let write_file = Some(WriteRequest { path: self.path, content, append: false, replaces });
        session
            .act(&self.vm, &ActRequest { write_file, reason: self.reason, ..ActRequest::default() }, None)
            .await
    }
}

async fn read_whole(session: &Session, vm: &VmRef, path: &str) -> Result<Vec<u8>> {
    let mut whole = Vec::new();
    let mut next_offset = Some(0);
    while let Some(offset) = next_offset {
        let request = ReadRequest { path: guest_path(path)?, offset, limit: Some(READ_AT_ONCE) };
        let part = session.client.read_file(vm, &request).await?;
        if part.size_bytes > LARGEST_INPUT as u64 {
            return Err(Error::invalid(format!("{} is larger than 64 MiB", text::quote(path))));
        }
        next_offset = part.next_offset;
        whole.extend(part.encoding.decode(part.content)?);
    }
    Ok(whole)
}

/// It works on bytes, so that a file which is not all UTF-8 can be edited too.
fn replace(file: &[u8], old: &str, new: &str, replaces_all: bool) -> Result<Vec<u8>> {
    if old.is_empty() {
        return Err(Error::invalid("old_text is empty").hint("write_file"));
    }
    let count_of =
        |text: &str| file.utf8_chunks().map(|chunk| chunk.valid().matches(text).count()).sum::<usize>();
    // A model writes line ends as LF, whatever the file has.
    let has_other_line_ends = count_of(old) == 0 && old.contains('\n') && !old.contains('\r');
    let [old, new] =
        [old, new].map(|text| if has_other_line_ends { text.replace('\n', "\r\n") } else { text.into() });
    match count_of(&old) {
        0 => {
            return Err(
                Error::not_found("old_text is not in it").hint("read_file, and copy the text exactly")
            );
        }
        count @ 2.. if !replaces_all => {
            return Err(Error::conflict(format!("old_text is in it {count} times"))
                .hint("more of the text around it, or replace_all"));
        }
        count if count.saturating_mul(new.len()) > LARGEST_INPUT => {
            return Err(Error::invalid("it would grow past 64 MiB"));
        }
        _ => {}
    }
    let mut edited = Vec::new();
    for chunk in file.utf8_chunks() {
        edited.extend(chunk.valid().replace(&old, &new).into_bytes());
        edited.extend(chunk.invalid());
    }
    Ok(edited)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_every_other_byte_and_the_files_line_ends() {
        assert_eq!(replace(b"\xff a\r\nb\r\nc", "a\nb", "x\ny", false).unwrap(), b"\xff x\r\ny\r\nc");
    }

    #[test]
    fn text_that_is_absent_or_ambiguous_is_refused() {
        assert_eq!(replace(b"a a", "b", "c", true).unwrap_err().kind, ErrorKind::NotFound);
        assert_eq!(replace(b"a a", "a", "c", false).unwrap_err().message, "old_text is in it 2 times");
        assert_eq!(replace(b"a a", "a", "c", true).unwrap(), b"c c");
    }
}
