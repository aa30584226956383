//! Tells code from data, by a file's name and by the command line of the process that reads it. No I/O.

use std::path::{Path, PathBuf};

const CODE_EXTENSIONS: [&str; 31] = [
    "awk", "bash", "cjs", "class", "cts", "jar", "js", "jsx", "ksh", "lua", "mjs", "mk", "mts", "node",
    "php", "pl", "pm", "pth", "py", "pyc", "pyz", "rake", "rb", "sed", "sh", "so", "sql", "tcl", "ts", "tsx",
    "zsh",
];
const CODE_NAMES: [&str; 8] =
    ["GNUmakefile", "Gemfile", "Justfile", "Makefile", "Rakefile", "justfile", "makefile", "package.json"];
const SHELLS: [&str; 8] = ["ash", "bash", "dash", "hush", "ksh", "mksh", "sh", "zsh"];
/// Programs whose code is in the file after `-f`, and whose operands are data.
const TAKE_FILE_FLAG: [&str; 9] = ["awk", "gawk", "gmake", "jq", "make", "mawk", "nawk", "psql", "sed"];
/// Programs that run the statements on their stdin, and whose operand is a database.
const DATABASE_CLIENTS: [&str; 4] = ["mariadb", "mysql", "psql", "sqlite"];
/// What the C library reads on behalf of any program, a shell included.
const LIBRARY_DATA: [&str; 13] = [
    "/etc/group",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/localtime",
    "/etc/nsswitch.conf",
    "/etc/passwd",
    "/etc/resolv.conf",
    "/etc/services",
    "/etc/locale.alias",
    "/usr/lib/locale",
    "/usr/share/locale",
    "/usr/share/terminfo",
    "/usr/share/zoneinfo",
];
/// The kernel cuts a process's name to this many bytes.
const LONGEST_NAME: usize = 15;

/// A program that runs its first operand, or its stdin if it has none.
struct Interpreter {
    names: &'static [&'static str],
    /// The letters of the flags that give the code in another way.
    inline_flags: &'static str,
    /// The flags that are followed by a value, which is not an operand.
    value_flags: &'static [&'static str],
}

const INTERPRETERS: [Interpreter; 6] = [
    Interpreter { names: &SHELLS, inline_flags: "c", value_flags: &["-o", "-O", "-eo", "-euo", "-euxo"] },
    Interpreter { names: &["python", "pypy"], inline_flags: "cm", value_flags: &["-W", "-X"] },
    Interpreter {
        names: &["node", "nodejs"],
        inline_flags: "ep",
        value_flags: &["-r", "--require", "--import", "--loader"],
    },
    Interpreter { names: &["perl", "ruby"], inline_flags: "eE", value_flags: &["-I", "-r"] },
    Interpreter { names: &["php"], inline_flags: "r", value_flags: &["-c", "-d"] },
    Interpreter { names: &["lua", "luajit", "tclsh"], inline_flags: "e", value_flags: &["-l"] },
];

/// Where an interpreter gets its code.
#[derive(PartialEq)]
enum Source<'a> {
    File(&'a str),
    Stdin,
    Inline,
}

pub fn has_code_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // A shared library's version comes after its extension.
    let is_library = without_version(&name).ends_with(".so");
    let has_extension = name.rsplit_once('.').is_some_and(|(_, end)| CODE_EXTENSIONS.contains(&end));
    is_library || has_extension || CODE_NAMES.contains(&&*name)
}

pub fn is_library_data(path: &Path) -> bool {
    LIBRARY_DATA.iter().any(|known| path.starts_with(known))
}

/// The source of a cached Python module. Python does not open it while the cache is fresh.
pub fn python_source(cached: &Path) -> Option<PathBuf> {
    let directory = cached.parent()?;
    if !directory.ends_with("__pycache__") {
        return None;
    }
    let (module, _) = cached.file_name()?.to_str()?.strip_suffix(".pyc")?.split_once('.')?;
    Some(directory.with_file_name(format!("{module}.py")))
}

fn without_version(name: &str) -> &str {
    name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

fn base_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

pub struct CommandLine {
    /// The kernel's name for the process. For a script with a `#!` line it is the script's name.
    pub name: String,
    pub argv: Vec<String>,
}

impl CommandLine {
    /// The program's name without its directory and version, and its arguments.
    fn split(&self) -> (&str, &[String]) {
        let mut argv = &self.argv[..];
        while let [first, rest @ ..] = argv {
            // A login shell has a dash in front of its name.
            match without_version(base_name(first).trim_start_matches('-')) {
                "busybox" => argv = rest,
                program => return (program, rest),
            }
        }
        ("", argv)
    }

    /// BusyBox's shell runs many tools in a fork of itself, which changes its name and keeps its arguments.
    fn is_forked_applet(&self) -> bool {
        let gave_the_name = |word: &String| {
            let word = base_name(word).trim_start_matches('-');
            word == self.name || (self.name.len() >= LONGEST_NAME && word.starts_with(&self.name))
        };
        let (program, arguments) = self.split();
        let mut possible_names = self.argv.iter().take(self.argv.len() - arguments.len() + 2);
        let is_inline = self.source() == Some(Source::Inline);
        let is_script_name = !is_inline && possible_names.any(gave_the_name);
        SHELLS.contains(&program) && !SHELLS.contains(&self.name.as_str()) && !is_script_name
    }

    pub fn is_shell(&self) -> bool {
        SHELLS.contains(&self.split().0) && !self.is_forked_applet()
    }

    /// The arguments that name files of code.
    pub fn scripts(&self) -> Vec<&str> {
        let (program, arguments) = self.split();
        if self.is_forked_applet() {
            // The applet's own arguments are out of sight, unless the shell's line has them.
            if !TAKE_FILE_FLAG.contains(&self.name.as_str()) {
                return Vec::new();
            }
            let words = arguments.iter().flat_map(|line| line.split([' ', '\t', '\n', ';', '\'', '"', ')']));
            return after_file_flags(words.filter(|word| !word.is_empty()));
        }
        if TAKE_FILE_FLAG.contains(&program) {
            return after_file_flags(arguments.iter().map(String::as_str));
        }
        match self.source() {
            Some(Source::File(script)) => vec![script],
            _ => Vec::new(),
        }
    }

    /// Whether the process takes what it reads from its stdin as code.
    pub fn runs_stdin(&self) -> bool {
        let is_interpreter = self.source() == Some(Source::Stdin) && !self.is_forked_applet();
        is_interpreter || DATABASE_CLIENTS.contains(&self.split().0)
    }

    fn source(&self) -> Option<Source<'_>> {
        let (program, arguments) = self.split();
        let interpreter = INTERPRETERS.iter().find(|interpreter| interpreter.names.contains(&program))?;
        let mut arguments = arguments.iter().map(String::as_str);
        while let Some(argument) = arguments.next() {
            let Some(flags) = argument.strip_prefix('-') else { return Some(Source::File(argument)) };
            // A capital letter takes the rest of its word as a value, as in `-Mstrict`.
            let letters = flags.split_inclusive(|c: char| !c.is_ascii_lowercase()).next().unwrap_or_default();
            if interpreter.value_flags.contains(&argument) {
                arguments.next();
            } else if letters.contains(|letter| interpreter.inline_flags.contains(letter)) {
                return Some(Source::Inline);
            } else if flags.is_empty() || (SHELLS.contains(&program) && letters.contains('s')) {
                break;
            }
        }
        Some(Source::Stdin)
    }
}

fn after_file_flags<'a>(mut words: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut files = Vec::new();
    while let Some(word) = words.next() {
        if ["-f", "-nf", "-Ef", "-rf", "--file", "--from-file"].contains(&word) {
            files.extend(words.next());
        } else {
            files.extend(word.strip_prefix("--file=").or(word.strip_prefix("-f")));
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The arguments are separated by commas.
    fn process(name: &str, argv: &str) -> CommandLine {
        CommandLine { name: name.into(), argv: argv.split(',').map(String::from).collect() }
    }

    #[test]
    fn a_name_says_code_only_by_its_end() {
        for name in ["/lib/libc.so.6", "/a/b.so", "/a/x.py", "/a/Makefile", "/a/package.json"] {
            assert!(has_code_name(Path::new(name)), "{name}");
        }
        for name in ["/etc/ld.so.cache", "/a/x.py.log", "/a.sh/notes", "/a/sh", "/a/data.json"] {
            assert!(!has_code_name(Path::new(name)), "{name}");
        }
    }

    #[test]
    fn a_cached_python_module_leads_to_its_source() {
        assert_eq!(python_source(Path::new("/a/__pycache__/x.cpython-311.pyc")), Some("/a/x.py".into()));
        assert_eq!(python_source(Path::new("/a/x.cpython-311.pyc")), None);
    }

    #[test]
    fn a_tool_that_runs_in_a_forked_shell_is_no_shell() {
        assert!(process("sh", "/bin/sh,-c,cat live").is_shell());
        assert!(process("deploy", "/bin/sh,-e,./deploy").is_shell());
        assert!(process("a-very-long-scr", "/bin/bash,/bin/a-very-long-script").is_shell());
        assert!(process("busybox", "busybox,sh,deploy").is_shell());
        assert!(!process("cat", "sh,-c,cat").is_shell());
        assert!(!process("cat", "/bin/sh,./deploy").is_shell());
    }

    #[test]
    fn only_the_arguments_that_hold_code_are_scripts() {
        for (name, argv, scripts) in [
            ("python3", "/usr/bin/python3.11,-W,ignore,-u,job,live", &["job"][..]),
            ("python3", "python3,-m,json.tool,live", &[]),
            ("perl", "perl,-ne,print,live", &[]),
            ("perl", "perl,-Mfeature=say,job", &["job"]),
            ("sed", "sed,-f,edits,live", &["edits"]),
            ("awk", "sh,-c,awk -f sum live; true", &["sum"]),
            ("tail", "sh,-c,tail -f live", &[]),
        ] {
            assert_eq!(process(name, argv).scripts(), scripts, "{argv}");
        }
    }

    #[test]
    fn stdin_is_code_only_for_an_interpreter_that_has_no_other() {
        for (name, argv) in [("sh", "sh"), ("bash", "bash,-s,one"), ("python3", "python3,-,one")] {
            assert!(process(name, argv).runs_stdin(), "{argv}");
        }
        for (name, argv) in [("sh", "sh,-ec,read line"), ("sh", "sh,job"), ("wc", "sh"), ("wc", "wc,-l")] {
            assert!(!process(name, argv).runs_stdin(), "{argv}");
        }
    }
}
