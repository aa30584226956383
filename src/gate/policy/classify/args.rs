//! Splits a program's arguments into flags and operands, as `getopt` would.

pub struct Args<'a> {
    pub all: &'a [String],
    flags: Vec<(String, Option<&'a str>)>,
    pub operands: Vec<&'a str>,
    /// Where each operand stands in `all`.
    pub positions: Vec<usize>,
}

impl<'a> Args<'a> {
    pub fn parse(all: &'a [String], takes_value: impl Fn(&str) -> bool) -> Self {
        let mut args = Self { all, flags: Vec::new(), operands: Vec::new(), positions: Vec::new() };
        let mut rest = all.iter().map(String::as_str).enumerate();
        let mut flags_ended = false;
        while let Some((position, arg)) = rest.next() {
            if flags_ended || arg == "-" || !arg.starts_with('-') {
                args.operands.push(arg);
                args.positions.push(position);
                continue;
            }
            flags_ended = arg == "--";
            let mut next = || rest.next().map(|(_, value)| value);
            let (name, value) = arg.split_once('=').map_or((arg, None), |(name, value)| (name, Some(value)));
            if arg.starts_with("--") || (name.len() > 2 && takes_value(name)) {
                let value = if value.is_none() && takes_value(name) { next() } else { value };
                args.flags.push((name.into(), value));
                continue;
            }
            // `-delete` may be one flag or six, so it is kept both ways.
            if name.len() > 2 {
                args.flags.push((name.into(), value));
            }
            for (at, letter) in arg.char_indices().skip(1).take_while(|(_, letter)| *letter != '=') {
                let flag = format!("-{letter}");
                if takes_value(&flag) {
                    let attached = &arg[at + letter.len_utf8()..];
                    args.flags.push((flag, if attached.is_empty() { next() } else { Some(attached) }));
                    break;
                }
                args.flags.push((flag, None));
            }
        }
        args
    }

    /// The first of `wanted` that is given, perhaps abbreviated.
    pub fn find<'w, S: AsRef<str>>(&self, wanted: &'w [S]) -> Option<&'w str> {
        let wanted = || wanted.iter().map(S::as_ref);
        self.find_exact(wanted()).or_else(|| {
            wanted().find(|flag| {
                self.flags.iter().any(|(name, value)| {
                    // What was taken for a value is a flag if the one before it needs none here.
                    abbreviates(name, flag) || (flag.starts_with("--") && *value == Some(flag))
                })
            })
        })
    }

    /// The first of `wanted` that is spelt out and not switched off, as a flag must be to make a command safer.
    pub fn find_exact<'w>(&self, wanted: impl IntoIterator<Item = &'w str>) -> Option<&'w str> {
        wanted.into_iter().find(|flag| {
            let last = self.flags.iter().rfind(|(name, _)| name == flag);
            let is_negated =
                self.all.iter().any(|arg| arg.strip_prefix("--no-") == Some(flag.trim_start_matches('-')));
            !is_negated
                && last.is_some_and(|(_, value)| !matches!(value, Some("false" | "none" | "0" | "\0")))
        })
    }

    pub fn values<S: AsRef<str>>(&self, wanted: &[S]) -> Vec<&'a str> {
        let given =
            self.flags.iter().filter(|(name, _)| wanted.iter().any(|flag| abbreviates(name, flag.as_ref())));
        given.filter_map(|(_, value)| *value).collect()
    }
}

fn abbreviates(given: &str, full: &str) -> bool {
    // `--data` is a flag of its own, not a short way to write `--data-file`.
    given == full
        || (given.len() > 2
            && given.starts_with("--")
            && full.strip_prefix(given).is_some_and(|rest| !rest.starts_with('-')))
}
