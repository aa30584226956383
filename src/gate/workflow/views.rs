//! What each caller gets to see of an action. Every route and event goes through here.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};

use super::services::Services;
use super::transcripts::Transcript;
use crate::gate::records::{Audience, Job, Record};
use crate::model::*;

/// Returns an action as lists and events show it. They never carry exact output.
pub fn listed(record: &Record, caller: &Caller) -> Action {
    record.view(Audience::of(caller, &record.action.namespace))
}

/// Gives a decider the exact form of an action that came with an event.
pub fn revealed(services: &Services, mut action: Action, caller: &Caller) -> Action {
    let can_still_run = action.is_open() || action.can_be_compensated();
    if can_still_run
        && Audience::of(caller, &action.namespace) == Audience::Decider
        && let Ok(record) = services.ledger.record(&action.id)
    {
        record.reveal(&mut action);
    }
    action
}

/// One action, with the output that this caller may have.
pub fn shown(services: &Services, record: &Record, caller: &Caller) -> Action {
    let mut action = listed(record, caller);
    if let Some(transcript) = services.transcripts.get(action.id.as_str())
        && action.started_at.is_some()
    {
        let captured = transcript.captured();
        if is_for_requester(record, caller) {
            action.stdout = captured.stdout.exact();
            action.stderr = captured.stderr.exact();
            action.dropped_bytes = captured.dropped_bytes();
            action.output_redacted = false;
            action.output_hidden_bytes = 0;
        } else if !action.state.has_ended() {
            let redactor = record.redactor(services.redactor());
            let [stdout, stderr] =
                [&captured.stdout, &captured.stderr].map(|tail| tail.redacted_so_far(&redactor));
            action.output_hidden_bytes = stdout.hidden_bytes() + stderr.hidden_bytes();
            action.stdout = stdout.into();
            action.stderr = stderr.into();
            action.dropped_bytes = captured.dropped_bytes();
        }
    }
    if let Some(compensation) = &mut action.compensation
        && compensation.requested_by.as_ref() == Some(&caller.name)
        && Audience::of(caller, &record.action.namespace) == Audience::Decider
        && let Some(transcript) = services.transcripts.get(&record.undo_tag())
    {
        let captured = transcript.captured();
        compensation.stdout = captured.stdout.exact();
        compensation.stderr = captured.stderr.exact();
    }
    action
}

/// A held request's body as it was sent. It is fetched as a script is, by the name `BODY_NAME`.
pub fn whole_body(services: &Services, record: &Record, job: &Job, name: &str) -> Result<Script> {
    if name != HttpRequest::BODY_NAME {
        return Err(Error::not_found(format!(
            "a request has no scripts, but only its {}",
            HttpRequest::BODY_NAME
        )));
    }
    let body = services.input_of(record, job)?.unwrap_or_default();
    Ok(Script {
        path: name.into(),
        kind: ScriptKind::Input,
        digest: job.subject.input.map(|input| input.digest.into()),
        text: Some(String::from_utf8_lossy(&body).into_owned()),
        ..Script::default()
    })
}

/// Output that is past its time is gone for the requester too.
fn is_for_requester(record: &Record, caller: &Caller) -> bool {
    record.belongs_to(caller) && (record.action.is_open() || record.deadline.is_some())
}

/// Waits for an action to start. Its requester then gets its exact output as it is printed. Anyone else
/// gets the stored form once it has ended, and so does a requester whose output is no longer held.
pub async fn output(
    services: &Arc<Services>,
    id: &ActionId,
    caller: &Caller,
) -> Result<BoxStream<'static, OutputPiece>> {
    let has_started = |record: &Record| record.launches > 0 || record.action.state.has_ended();
    let record = services.ledger.wait_for(id, has_started).await?;
    if is_for_requester(&record, caller)
        && let Some(transcript) = services.transcripts.get(id.as_str())
    {
        return Ok(exact_pieces(&transcript));
    }
    let action = services.ledger.wait_for(id, |record| record.action.state.has_ended()).await?.action;
    let mut pieces = Vec::new();
    let mut skipped_bytes = action.dropped_bytes;
    for (stream, text) in [(OutputStream::Stdout, action.stdout), (OutputStream::Stderr, action.stderr)] {
        if !text.is_empty() {
            let skipped_bytes = std::mem::take(&mut skipped_bytes);
            let hidden_bytes = action.output_hidden_bytes;
            pieces.push(OutputPiece {
                redacted: true,
                hidden_bytes,
                skipped_bytes,
                ..OutputPiece::exact(stream, text.as_bytes())
            });
        }
    }
    Ok(stream::iter(pieces).boxed())
}

fn exact_pieces(transcript: &Transcript) -> BoxStream<'static, OutputPiece> {
    let pieces = stream::unfold(transcript.reader(), async |mut reader| {
        let piece = reader.next().await?;
        let skipped_bytes = std::mem::take(&mut reader.skipped_bytes);
        Some((OutputPiece { skipped_bytes, ..OutputPiece::exact(piece.stream, &piece.bytes) }, reader))
    });
    pieces.boxed()
}
