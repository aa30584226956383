//! Waits for an action, prints its output, and says why if it did not succeed.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use super::{Invocation, output, progress, review};
use crate::api::Client;
use crate::model::units::Size;
use crate::model::*;

/// Follows an action for its requester, who gets the output as it comes, and the action as the verb's result.
pub async fn follow(call: &Invocation, client: &Client, action: Action, until: Until) -> Result<Action> {
    if call.json || until != Until::Ended {
        let action = wait_and_show(call, client, action, until).await?;
        if call.json {
            output::print_json(&action)?;
        }
        return Ok(action);
    }
    let id = &action.id;
    stream_output(client, id).await.map_err(|error| cannot_follow(id, &error))?;
    let action = client.await_action(id).await.map_err(|error| cannot_follow(id, &error))?;
    explain_end(&action);
    Ok(action)
}

/// Prints the output only once the action has ended, and nothing on stdout if the result is to be JSON.
pub async fn wait_and_show(
    call: &Invocation,
    client: &Client,
    mut action: Action,
    until: Until,
) -> Result<Action> {
    if !until.is_met_by(&action) {
        let id = action.id;
        let reached = progress::during(&format!("waiting for {id}"), client.action_until(&id, until)).await;
        action = reached.map_err(|error| cannot_follow(&id, &error))?;
    }
    if !call.json && action.state.has_ended() {
        warn_of_gaps(action.dropped_bytes, action.output_hidden_bytes);
        output::write_guest_text(io::stdout(), &action.stdout)?;
        output::write_guest_text(io::stderr(), &action.stderr)?;
    } else if !call.json {
        output::print(review::summary(&action))?;
    }
    explain_end(&action);
    Ok(action)
}

fn cannot_follow(id: &ActionId, error: &Error) -> Error {
    Error::new(error.kind, format!("cannot follow {id}: {error}"))
        .safe("it is on record, and runs at most once")
        .hint(format!("torpor action {id} --wait"))
}

fn explain_end(action: &Action) {
    for approval in &action.approvals {
        if let Some(note) = &approval.note {
            output::note(text::escape(&format!("{} approved it: {note}", approval.by)));
        }
    }
    if action.state.has_ended() && action.state != ActionState::Succeeded {
        output::note(review::failure(action).report());
    }
}

fn warn_of_gaps(skipped_bytes: u64, hidden_bytes: u64) {
    if skipped_bytes > 0 {
        output::warn(&format!("the first {} of its output was not kept", Size(skipped_bytes)));
    }
    if hidden_bytes > 0 {
        output::warn(&format!("this is the stored form of its output, with {} redacted", Size(hidden_bytes)));
    }
}

async fn stream_output(client: &Client, id: &ActionId) -> Result<()> {
    let mut pieces = client.output(id).await?;
    let mut stdout = Printer::new(io::stdout());
    let mut stderr = Printer::new(io::stderr());
    let mut next = progress::during(&format!("waiting for {id}"), pieces.next::<OutputPiece>()).await?;
    if let Some(first) = &next {
        warn_of_gaps(first.skipped_bytes, first.hidden_bytes);
    }
    while let Some(piece) = next {
        let bytes = piece.encoding.decode(piece.content)?;
        match piece.stream {
            OutputStream::Stdout => stdout.print(&bytes)?,
            OutputStream::Stderr => stderr.print(&bytes)?,
        }
        next = pieces.next().await?;
    }
    Ok(())
}

/// Prints one stream as it comes: escaped for a terminal, and unchanged for a file or a pipe.
struct Printer<To> {
    to: To,
    /// Holds the start of a character that a piece ended in.
    decoder: encoding_rs::Decoder,
}

impl<To: AsFd + IsTerminal> Printer<To> {
    fn new(to: To) -> Self {
        Self { to, decoder: encoding_rs::UTF_8.new_decoder_without_bom_handling() }
    }

    fn print(&mut self, bytes: &[u8]) -> Result<()> {
        if !self.to.is_terminal() {
            return output::write(&self.to, bytes);
        }
        let mut decoded =
            String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let _fits = self.decoder.decode_to_string(bytes, &mut decoded, false);
        let mut escaped = output::escape_lines(&decoded);
        if !decoded.ends_with('\n') {
            escaped.pop();
        }
        output::write(&self.to, escaped.as_bytes())
    }
}
