//! A trace: the times at which agents called their VMs, from a CSV file or from the audit log.

use std::collections::BTreeMap;
use std::time::Duration;

use csv::{Position, ReaderBuilder, StringRecord, Trim};

use super::units::MIB;
use super::{AuditEntry, AuditEvent, Error, Result, text};

pub const LARGEST_FILE: u64 = 32 * MIB;
/// It leaves room for seconds since 1970, and refuses milliseconds since then.
const LATEST_SECONDS: f64 = 1e10;
/// The audited verbs that need a VM awake.
const CALLING_VERBS: [&str; 7] = ["exec", "shell", "cp", "ssh", "attach", "read file", "restore"];

/// For each agent, the times of its calls. They count from any start that the agent's calls share.
#[derive(Debug, Default, PartialEq)]
pub struct Trace(BTreeMap<String, Vec<Duration>>);

/// Where a file has its two columns.
struct Columns {
    agent: usize,
    seconds: usize,
    count: usize,
}

impl Trace {
    /// Reads the columns `agent` and `seconds`. Other columns and empty lines are ignored.
    pub fn from_csv(bytes: &[u8]) -> Result<Self> {
        let text = text::decode(bytes)?;
        let mut reader = ReaderBuilder::new();
        reader.has_headers(false).flexible(true).trim(Trim::All).delimiter(delimiter_of(&text));
        let mut trace = Self::default();
        let mut columns = None;
        for row in reader.from_reader(text.as_bytes()).records() {
            let row = row.map_err(|error| Error::invalid(error.to_string()))?;
            if row.iter().all(str::is_empty) {
                continue;
            }
            let on_its_line =
                |error: Error| error.context(format!("line {}", line_of(&text, row.position())));
            match &columns {
                None => columns = Some(Columns::find(&row).map_err(on_its_line)?),
                Some(columns) => {
                    let (agent, at) = columns.read(&row).map_err(on_its_line)?;
                    trace.add(agent, at);
                }
            }
        }
        if trace.is_empty() {
            return Err(
                Error::invalid("it has no calls").hint("a header agent,seconds and a line for each call")
            );
        }
        Ok(trace)
    }

    pub fn add(&mut self, agent: &str, at: Duration) {
        self.0.entry(agent.into()).or_default().push(at);
    }

    /// Adds an entry of the audit log if it records a call. Each VM counts as one agent.
    pub fn add_if_call(&mut self, entry: &AuditEntry) {
        let is_call = match entry.event {
            AuditEvent::Operation => entry.verb.as_deref().is_some_and(|verb| CALLING_VERBS.contains(&verb)),
            AuditEvent::Requested => true,
            _ => false,
        };
        if is_call && let Some(vm) = &entry.vm_id {
            self.add(vm.as_str(), Duration::from_millis(entry.at.millis()));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For each agent, the time from each of its calls to the next.
    pub fn gaps(&self) -> impl ExactSizeIterator<Item = Vec<Duration>> {
        self.0.values().map(|times| {
            let mut times = times.clone();
            times.sort();
            times.windows(2).map(|pair| pair[1] - pair[0]).collect()
        })
    }
}

/// Spreadsheets separate with semicolons or tabs too. The header shows which.
fn delimiter_of(text: &str) -> u8 {
    text.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',')
}

/// The reader's own count of lines leaves out the line ends that it skipped just before a row.
fn line_of(text: &str, position: Option<&Position>) -> usize {
    let (before, rest) =
        text.split_at_checked(position.map_or(0, Position::byte) as usize).unwrap_or((text, ""));
    let start = before.len() + rest.bytes().take_while(|byte| b"\r\n".contains(byte)).count();
    text[..start].replace("\r\n", "\n").matches(['\r', '\n']).count() + 1
}

impl Columns {
    fn find(header: &StringRecord) -> Result<Self> {
        let place_of = |name: &str| {
            let mut places = (0..header.len()).filter(|&place| header[place].eq_ignore_ascii_case(name));
            match (places.next(), places.next()) {
                (Some(place), None) => Ok(place),
                (Some(_), Some(_)) => Err(Error::invalid(format!("the header has the column {name} twice"))),
                (None, _) => Err(Error::invalid(format!("the header has no column {name}"))
                    .hint("a first line that reads agent,seconds")),
            }
        };
        Ok(Self { agent: place_of("agent")?, seconds: place_of("seconds")?, count: header.len() })
    }

    fn read<'a>(&self, row: &'a StringRecord) -> Result<(&'a str, Duration)> {
        const NUMBER_HINT: &str = "a number such as 1234.5, with a decimal point and no other separator";
        if row.iter().skip(self.count).any(|cell| !cell.is_empty()) {
            let message = format!("it has {} values, and the header has {}", row.len(), self.count);
            return Err(Error::invalid(message).hint(NUMBER_HINT));
        }
        let cell = |place: usize, name: &str| match row.get(place) {
            None | Some("") => Err(Error::invalid(format!("it has no value for {name}"))),
            Some(cell) => Ok(cell),
        };
        let agent = cell(self.agent, "agent")?;
        let seconds = cell(self.seconds, "seconds")?;
        match seconds.parse::<f64>() {
            Ok(number) if (0.0..=LATEST_SECONDS).contains(&number) => {
                Ok((agent, Duration::from_millis((number * 1000.0).round() as u64)))
            }
            _ => {
                let seconds = text::quote(seconds);
                Err(Error::invalid(format!(
                    "{seconds} is not a number of seconds from 0 to {LATEST_SECONDS}"
                ))
                .hint(NUMBER_HINT))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn gaps(file: &[u8]) -> Vec<Vec<Duration>> {
        Trace::from_csv(file).unwrap().gaps().collect()
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = "agent,seconds\na,1.5\na,4\nb,2\n";
        let expected = [vec![Duration::from_millis(2500)], vec![]];
        for file in [
            clean,
            "\u{feff}agent,seconds\r\na,1.5\r\na,4\r\nb,2",
            "agent,seconds\ra,1.5\ra,4\rb,2\r",
            "\n,\n Agent , SECONDS \n\n\"a\",\"1.5\"\n , \n a , 4.0 ,\nb,2e0\n\n",
            "seconds;note;agent\n4;x, y;a\n2;;b\n1.5;;a\n",
            "agent\tseconds\na\t1.5\nb\t2\na\t4\n",
        ] {
            assert_eq!(gaps(file.as_bytes()), expected, "{file:?}");
        }
        let utf16 = Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(gaps(&utf16), expected);
    }

    #[test]
    fn a_malformed_file_is_refused_with_its_line() {
        for (file, cause) in [
            ("", "it has no calls"),
            ("agent,seconds\n", "it has no calls"),
            ("a,1\n", "line 1: the header has no column agent"),
            ("agent,seconds,seconds\n", "line 1: the header has the column seconds twice"),
            ("agent,seconds\na,1\na\n", "line 3: it has no value for seconds"),
            ("agent,seconds\n,1\n", "line 2: it has no value for agent"),
            ("agent,seconds\na,1,5\n", "line 2: it has 3 values"),
            ("agent;seconds\na;1,5\n", "line 2: \"1,5\" is not a number"),
            ("agent,seconds\r\n\r\na,1\r\n\r\na,soon\r\n", "line 5: \"soon\" is not a number"),
            ("agent,seconds\n\"a\nb\",1\na,-1\n", "line 4: \"-1\" is not a number"),
            ("agent,seconds\na,NaN\n", "line 2: \"NaN\" is not a number"),
            ("agent,seconds\na,1e300\n", "line 2: \"1e300\" is not a number"),
        ] {
            let message = Trace::from_csv(file.as_bytes()).unwrap_err().message;
            assert!(message.starts_with(cause), "{file:?}: {message}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded(512))]

        #[test]
        fn any_file_gives_calls_or_names_one_of_its_lines(
            pieces in prop::collection::vec(
                prop::sample::select(&["a,1\n", "é", ",", ";", "\"", "\n", "\r", "\r\n", "-", "7", ".", "e", "\u{feff}"]),
                0..16,
            ),
        ) {
            let file = format!("agent,seconds\nfirst,0\n{}", pieces.concat());
            match Trace::from_csv(file.as_bytes()) {
                Ok(trace) => prop_assert!(trace.gaps().len() >= 1),
                Err(error) => {
                    let line = error.message.strip_prefix("line ").and_then(|rest| rest.split(':').next()?.parse().ok());
                    let last = file.matches(['\r', '\n']).count() + 1;
                    prop_assert!(line.is_some_and(|line: usize| (3..=last).contains(&line)), "{}", error.message);
                }
            }
        }
    }
}
