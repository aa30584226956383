//! Writes a file as a shell line, so that the gate rates, shows and records it like any other change.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rmcp::model::CallToolResult;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Call, Effect, Session};
use crate::model::*;

/// As Base64 and with its path, this still fits the gate's longest command.
const LARGEST_WRITE: usize = 40 << 10;

/// Write a file exactly, making its directories, through the risk gate. One call takes 40960 bytes; append the rest.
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
        let (path, bytes) = (guest_path(&self.path)?, self.encoding.decode(self.content)?);
        if bytes.len() > LARGEST_WRITE {
            let message =
                format!("the content has {} bytes, and one call takes {LARGEST_WRITE}", bytes.len());
            return Err(Error::invalid(message)
                .safe("nothing was written")
                .hint("write the start, then append the rest"));
        }
        let request = |source: &str| ActRequest {
            command: vec![line(source, &path, self.append)],
            reason: self.reason.clone(),
            key: self.key.clone(),
            ..ActRequest::default()
        };
        // Text stays readable to the approver and the redactor, unless quoting takes it past the gate's limits.
        if let Some(text) = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0')) {
            match session.act(&self.vm, &request(&format!("printf %s {}", quote(text))), None).await {
                Err(error) if error.kind == ErrorKind::Invalid => {}
                outcome => return outcome,
            }
        }
        session
            .act(&self.vm, &request(&format!("printf %s '{}' | base64 -d", STANDARD.encode(&bytes))), None)
            .await
    }
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn line(source: &str, path: &str, append: bool) -> String {
    let directory = path.rsplit_once('/').map(|it| it.0).filter(|it| !it.is_empty());
    let prepare = directory.map(|it| format!("mkdir -p {} && ", quote(it))).unwrap_or_default();
    format!("{prepare}{source} {} {}", if append { ">>" } else { ">" }, quote(path))
}
