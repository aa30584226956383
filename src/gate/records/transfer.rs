//! The records of a VM's actions, as they travel with it through the archive.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ledger::Ledger;
use super::machine::Step;
use super::record::Record;
use crate::fleet::ArrivingActions;
use crate::gate::secrets::Redacted;
use crate::model::retention::Moment;
use crate::model::units::MIB;
use crate::model::{ActionId, Error, Result, VmId};

const MOST_RECORDS: u32 = 1000;
/// For the ended actions together. Every open one travels.
const MOST_RECORD_BYTES: u64 = 4 * MIB;
const MOST_INPUT_BYTES: u64 = 16 * MIB;

#[derive(Serialize, Deserialize)]
struct Carried {
    record: Record,
    /// In Base64.
    input: Option<String>,
}

/// Oldest first.
pub fn export(ledger: &Ledger, vm: &VmId) -> Result<Vec<Value>> {
    let mut records = ledger.open_records_of(vm);
    let mut bytes = 0;
    for record in ledger.of_vm(vm, MOST_RECORDS)? {
        bytes += serde_json::to_vec(&record)?.len() as u64;
        if bytes > MOST_RECORD_BYTES {
            break;
        } else if !records.iter().any(|open| open.action.id == record.action.id) {
            records.push(record);
        }
    }
    records.sort_by_key(|record| record.action.created_at);
    let mut room = MOST_INPUT_BYTES;
    let carry = |record: Record| {
        let input = record.job.as_ref().and_then(|job| job.subject.input).filter(|input| input.size <= room);
        room -= input.map_or(0, |input| input.size);
        // An input that cannot be read stays behind, and its action is cancelled on arrival.
        let input = ledger.inputs.read(&record.action.id, input).ok().flatten();
        Ok(serde_json::to_value(Carried { record, input: input.map(|input| BASE64_STANDARD.encode(input)) })?)
    };
    records.into_iter().map(carry).collect()
}

pub fn import(
    ledger: &Ledger,
    ArrivingActions { vm, records, is_exact, clocks }: ArrivingActions,
) -> Result<()> {
    let translate = |moment: Moment| moment.translated(clocks.0, clocks.1);
    let mut arrivals = Vec::new();
    for value in records {
        let Carried { mut record, input } = Carried::deserialize(value).map_err(damaged)?;
        // An id becomes a path, so it is checked like any other input.
        if record.action.vm_id != *vm || ActionId::parse(record.action.id.as_str()).is_none() {
            return Err(damaged("it is not one of that VM's"));
        }
        record.deadline = record.deadline.map(translate);
        record.forget_at = record.forget_at.map(translate);
        let needs_input =
            record.launches == 0 && record.job.as_ref().is_some_and(|job| job.subject.input.is_some());
        let mut step = Step::Moved { is_exact };
        if let Some(input) = input {
            ledger.inputs.put(&record.action.id, &BASE64_STANDARD.decode(input).map_err(damaged)?)?;
        } else if needs_input && is_exact {
            let reason = Redacted::trusted("its input could not move with its VM");
            step = Step::Cancel { by: None, reason: Some(reason) };
        }
        arrivals.push((record, step));
    }
    ledger.take_in(arrivals)
}

fn damaged(why: impl std::fmt::Display) -> Error {
    Error::damaged(format!("the record of an action in the archive: {why}"))
}
