//! The verb `usage`: what VMs and namespaces have used, as tables, JSON or CSV.

use std::process::ExitCode;

use clap::Args;

use super::table::table;
use super::{Invocation, Verb, output};
use crate::model::*;

/// Show what each VM and namespace has used, and what the home takes on disk
///
/// Figures count from each VM's creation, and a namespace's include the VMs that were deleted. With [prices]
/// in the configuration, the cost stands beside that of never sleeping. It wakes nothing.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor usage --namespace research
  torpor usage --csv > usage.csv")]
pub struct Usage {
    /// Only this namespace
    #[arg(long)]
    namespace: Option<Name>,
    /// Print CSV: a line for each VM, and then one for each namespace
    #[arg(long)]
    csv: bool,
}

impl Verb for Usage {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        if self.csv && call.json {
            return Err(Error::invalid("--csv and --json cannot be used together").hint("one of them"));
        }
        let report = call.connect().await?.usage(self.namespace.as_ref()).await?;
        if self.csv {
            let lines = csv(&report).map_err(|error| Error::failed(format!("cannot write CSV: {error}")))?;
            return output::write(std::io::stdout(), &lines).map(|()| ExitCode::SUCCESS);
        }
        if report.namespaces.is_empty() && !call.json {
            output::note("Nothing has been used yet. Make a VM with: torpor create NAME");
            return Ok(ExitCode::SUCCESS);
        }
        call.report(&report, |report| match &report.disk {
            Some(disk) => format!("{}\n\n{}", tables(report), disk_tables(disk)),
            None => tables(report),
        })
    }
}

fn tables(report: &UsageReport) -> String {
    let vms = report.vms.iter().map(|vm| {
        let name = FullName { namespace: vm.namespace.clone(), name: vm.name.clone() };
        (format!("{name}{}", if vm.state == VmState::Removed { " (removed)" } else { "" }), &vm.metered)
    });
    let namespaces = report.namespaces.iter().map(|usage| (format!("{}/*", usage.namespace), &usage.metered));
    let total = (report.namespaces.len() > 1).then(|| ("(total)".into(), &report.total));
    let rows = vms.chain(namespaces).chain(total).map(|(name, metered)| {
        let always_on_cost = metered.always_on_cost.filter(|&cost| cost > 0.0);
        let saved = metered.cost.zip(always_on_cost).map(|(cost, always_on)| 1.0 - cost / always_on);
        [
            name,
            units::countdown(std::time::Duration::from_secs((metered.amounts.awake_hours * 3600.0) as u64)),
            format!("{:.1}", metered.amounts.cpu_seconds),
            figure(metered.amounts.memory_gib_hours),
            figure(metered.amounts.storage_gib_hours),
            output::or_absent(metered.cost.map(figure)),
            output::or_absent(metered.always_on_cost.map(figure)),
            output::or_absent(saved.map(|saved| format!("{}%", (saved * 100.0).floor() as i64))),
        ]
    });
    let cost = format!("COST {}", report.currency.as_deref().unwrap_or_default());
    let [a, b, c, d, e] = ["NAME", "AWAKE", "CPU SECONDS", "MEMORY GiB-h", "STORAGE GiB-h"];
    match report.currency {
        Some(_) => table([a, b, c, d, e, &cost, "ALWAYS ON", "SAVED"], rows),
        None => table([a, b, c, d, e], rows.map(|[a, b, c, d, e, ..]| [a, b, c, d, e])),
    }
}

fn disk_tables(disk: &DiskReport) -> String {
    let parts = disk.parts.iter().map(|part| (part.name.as_str(), part.bytes));
    let totals = [("(the whole home)", disk.home_bytes), ("(free on its disk)", disk.free_bytes)];
    let parts = table(
        ["DISK", "SIZE"],
        parts.chain(totals).map(|(name, bytes)| [name.into(), units::Size(bytes).to_string()]),
    );
    if disk.savings.is_empty() {
        return parts;
    }
    let savings = disk
        .savings
        .iter()
        .map(|saving| [units::Size(saving.bytes).to_string(), saving.what.clone(), saving.command.clone()]);
    format!("{parts}\n\n{}", table(["TO GAIN ABOUT", "GIVE UP", "WITH"], savings))
}

/// Two decimals, or as many more as show two figures of a small amount.
fn figure(amount: f64) -> String {
    let decimals = if amount > 0.0 { (1.0 - amount.log10().floor()).clamp(2.0, 8.0) } else { 2.0 };
    format!("{amount:.*}", decimals as usize)
}

fn csv(report: &UsageReport) -> csv::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let header = "kind,namespace,name,id,awake_hours,cpu_seconds,memory_gib_hours,storage_gib_hours,\
                  always_on_memory_gib_hours,cost,always_on_cost,currency";
    writer.write_record(header.split(','))?;
    let vms = report.vms.iter().map(|vm| ("vm", &vm.namespace, vm.name.as_str(), vm.id.as_str(), vm.metered));
    let namespaces =
        report.namespaces.iter().map(|usage| ("namespace", &usage.namespace, "", "", usage.metered));
    for (kind, namespace, name, id, Metered { amounts, cost, always_on_cost }) in vms.chain(namespaces) {
        let amounts = [
            amounts.awake_hours,
            amounts.cpu_seconds,
            amounts.memory_gib_hours,
            amounts.storage_gib_hours,
            amounts.always_on_memory_gib_hours,
        ];
        let numbers = amounts.map(Some).into_iter().chain([cost, always_on_cost]);
        let numbers = numbers.map(|number| number.map(|number| format!("{number:.9}")).unwrap_or_default());
        let currency = as_text(report.currency.as_deref().unwrap_or_default());
        let words = [kind, namespace.as_str(), name, id].map(as_text);
        writer.write_record(words.into_iter().chain(numbers).chain([currency]))?;
    }
    writer.into_inner().map_err(|error| error.into_error().into())
}

/// Puts an apostrophe before whatever a spreadsheet would turn into a formula, a number, a date or a truth value.
fn as_text(cell: &str) -> String {
    const MONTHS: &str =
        "january february march april may june july august september october november december";
    let lower = cell.to_ascii_lowercase();
    let (word, rest) = lower.split_at(lower.find(|c: char| !c.is_ascii_lowercase()).unwrap_or(lower.len()));
    let is_converted = match (word, rest) {
        ("", _) => !rest.is_empty(),
        (_, "") => word == "true" || word == "false",
        _ => word.len() >= 3 && MONTHS.split(' ').any(|month| month.starts_with(word)),
    };
    format!("{}{}", if is_converted { "'" } else { "" }, text::escape(cell))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_in_a_spreadsheet() {
        for converted in ["007", "1e5", "3-4", "TRUE", "may-1", "Sept2", "=1+1", "@x", "-1", "+1"] {
            assert_eq!(as_text(converted), format!("'{converted}"));
        }
        for plain in ["", "coder-17", "may", "market-1", "vm-0123456789ab", "USD"] {
            assert_eq!(as_text(plain), plain);
        }
    }

    #[test]
    fn a_small_amount_does_not_read_as_nothing() {
        assert_eq!([0.0, 0.000_123, 0.5, 1234.567].map(figure), ["0.00", "0.00012", "0.50", "1234.57"]);
    }
}
