//! Reads a guest's file for a caller who may not run commands freely.
//!
//! An action's output is stored. A file's content must not be, so the gate only rates the read.

use axum::Json;
use axum::extract::State;

use super::Services;
use super::extract::{Query, Reply};
use crate::guest::SpawnOptions;
use crate::model::*;

const USUAL_PART: u32 = 64 << 10;
const LARGEST_PART: u32 = 1 << 20;
/// Room for the line that gives the size, or for a complaint.
const LONGEST_LINE: usize = 1024;
const SCRIPT: &str = r#"test -f "$1" || exit 44; wc -c < "$1" && tail -c "+$2" < "$1" | head -c "$3""#;
const NOT_A_FILE: i32 = 44;

pub async fn read(
    State(api): State<Services>,
    vm: VmRef,
    Query(request): Query<ReadRequest>,
) -> Reply<FilePart> {
    let doing = format!("cannot read {} in {vm}", text::quote(&request.path));
    try_read(&api, &vm, request).await.map(Json).context(&doing)
}

async fn try_read(api: &Services, vm: &VmRef, request: ReadRequest) -> Result<FilePart> {
    let path = guest_path(&request.path)?;
    let limit = request.limit.unwrap_or(USUAL_PART);
    if !(1..=LARGEST_PART).contains(&limit) || request.offset >= i64::MAX as u64 {
        return Err(Error::invalid(format!(
            "a part has from 1 to {LARGEST_PART} bytes, at an offset that a file can have"
        )));
    }
    let vm = api.fleet.vm(vm)?;
    let command = vec!["cat".into(), path.clone()];
    let request_to_rate =
        ClassifyRequest { command, namespace: vm.namespace.clone(), cwd: None, vm: Some(vm.name.clone()) };
    let rating = api.gate.classify(request_to_rate).await?;
    if rating.risk > Risk::Low {
        let refusal = format!("the policy rates that {}: {}", rating.risk, rating.reason);
        return Err(Error::new(ErrorKind::Forbidden, refusal).hint("ask the gate to run cat"));
    }

    let patience = api.fleet.settings().config.timeouts.guest.0;
    let argv = ["sh", "-c", SCRIPT, "sh", &path, &(request.offset + 1).to_string(), &limit.to_string()];
    let timeout_ms = Some(patience.as_millis() as u64);
    let spec = CommandSpec { argv: argv.map(String::from).into(), timeout_ms, ..CommandSpec::default() };
    let command = api.fleet.spawn(&vm.id.into(), spec, SpawnOptions::default()).await?;
    let printed = tokio::time::timeout(2 * patience, collect(command, limit as usize + LONGEST_LINE)).await;
    let printed = printed.map_err(|_| Error::unavailable("the guest did not answer in time"))??;
    let part = printed.iter().position(|&byte| byte == b'\n').and_then(|end| {
        let size = str::from_utf8(&printed[..end]).ok()?.trim().parse().ok()?;
        Some(FilePart::new(printed[end + 1..].to_vec(), request.offset, size))
    });
    part.ok_or_else(|| Error::failed("the guest did not give its size"))
}

async fn collect(
    Command { mut output, stdin: _stdin, control: _control, .. }: Command,
    most: usize,
) -> Result<Vec<u8>> {
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    while stdout.len() + stderr.len() <= most {
        match output.recv().await {
            Some(Output::Stdout(bytes)) => stdout.extend(bytes),
            Some(Output::Stderr(bytes)) => stderr.extend(bytes),
            Some(Output::Exit(0)) if stderr.is_empty() => return Ok(stdout),
            Some(Output::Exit(NOT_A_FILE)) => return Err(Error::not_found("there is no such regular file")),
            Some(Output::Exit(status)) => {
                let said = text::quote(String::from_utf8_lossy(&stderr).trim());
                return Err(Error::failed(format!("the guest exited with {status} and said {said}")));
            }
            Some(Output::Lost(error)) => return Err(error),
            None => return Err(Error::unavailable("its guest went away")),
        }
    }
    Err(Error::failed("the guest sent more than was asked for"))
}
