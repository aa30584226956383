//! What the command line promises without an orchestrator: help, errors and exit statuses.

use std::process::{Command, Stdio};

use tempfile::TempDir;

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// `TORPOR_SOCKET` keeps every verb from starting an orchestrator.
    fn command(&self, line: &str) -> Command {
        let (home, mut command) = (self.0.path(), Command::new(env!("CARGO_BIN_EXE_torpor")));
        command
            .args(line.split(' '))
            .current_dir(home)
            .env_clear()
            .env("HOME", home)
            .env("TORPOR_HOME", home);
        command.env("TORPOR_SOCKET", home.join("nobody.sock")).stdin(Stdio::null());
        command
    }

    fn run(&self, line: &str) -> Outcome {
        outcome(&mut self.command(line))
    }

    /// Checks that `line` gives one error that holds `cause`, and returns it.
    #[track_caller]
    fn refuses(&self, line: &str, expected_status: i32, cause: &str) -> String {
        let Outcome { status, stdout, stderr } = self.run(line);
        assert_eq!((status, stdout.as_str()), (expected_status, ""), "{line}: {stderr}");
        let mut lines = stderr.lines();
        assert!(lines.next().is_some_and(|it| it.starts_with("error: ")), "{line}: {stderr}");
        assert!(lines.all(|it| it.starts_with("  ")), "{line}: {stderr}");
        assert!(stderr.contains(cause), "{line}: {stderr}");
        stderr
    }
}

fn outcome(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Outcome { status: output.status.code().unwrap(), stdout, stderr }
}

#[test]
fn every_verb_has_help_with_an_example() {
    let home = Home::new();
    let help = home.run("--help").stdout;
    let listed = help.lines().skip_while(|it| *it != "Verbs:").skip(1).take_while(|it| !it.is_empty());
    let verbs: Vec<_> =
        listed.filter_map(|it| it[2..].split(' ').next()).filter(|it| !it.is_empty()).collect();
    assert!(verbs.contains(&"hibernate"), "{help}");
    for verb in verbs.into_iter().filter(|it| *it != "help") {
        let Outcome { status, stdout, .. } = home.run(&format!("{verb} --help"));
        assert!(status == 0 && stdout.contains("Examples:"), "{verb}: {stdout}");
    }
}

#[test]
fn a_bad_value_is_one_error_with_its_own_hint() {
    assert_eq!(
        Home::new().refuses("create a --memory lots", 2, ""),
        "error: --memory: \"lots\" is not a size\n  try: a number and a unit, such as 256MiB or 2GB\n"
    );
}

#[test]
fn wrong_usage_exits_2_and_names_the_cause() {
    let home = Home::new();
    for (line, cause) in [
        ("hibernat a", "try: torpor hibernate"),
        ("hibernate", "missing <NAME>"),
        ("hibernate a --cld", "try: --cold"),
        ("hibernate a --standby --cold", "cannot be used with"),
        ("replay calls.csv --idle soon", "auto"),
        ("replay calls.csv --standby-memory-fraction 2", "from 0 to 1"),
        ("create ../x", "\"../x\" is not NAME or NAMESPACE/NAME"),
        ("create a --retain -3d", "\"-3d\" is not a duration"),
        ("create a --cpus 0", "--cpus cannot be \"0\""),
        ("create a --memory", "--memory needs a value"),
        ("create a --label team", "is not KEY=VALUE"),
        ("create x/a --namespace y", "is not in the namespace y"),
        ("fork a --count 0", "--count cannot be"),
        ("ls --state asleep", "hibernated"),
        ("restore a b --snapshot snap-0123456789ab", "one VM"),
        ("retain a --renew --no-renew", "cannot be used with"),
        ("prune --vm a", "--keep"),
        ("approve ../stop", "is not an action's id"),
        ("act a --risk huge -- true", "low, medium, high, critical"),
        ("cp a b", "neither path is in a guest"),
        ("completions dos", "bash"),
        ("--read-only rm a --yes", "apply to the console"),
    ] {
        assert!(home.refuses(line, 2, cause).contains("\n  try: "), "{line}");
    }
}

#[test]
fn an_argument_is_never_echoed_raw_or_at_length() {
    let (home, word) = (Home::new(), format!("\x1b[2J{}", "x".repeat(10_000)));
    for line in ["", "show ", "ls --", "fork a --count ", "ls --json=", "completions "] {
        let error = home.refuses(&format!("{line}{word}"), 2, "");
        assert!(!error.contains('\x1b') && error.len() < 500, "{line}: {error}");
    }
}

#[test]
fn exec_and_shell_use_125_for_all_their_own_failures() {
    let home = Home::new();
    home.refuses("exec a", 125, "missing <CMD>");
    home.refuses("--config c.toml exec a --timeout soon -- true", 125, "is not a duration");
    home.refuses("exec a --config missing.toml -- true", 125, "missing.toml");
    home.refuses("exec a -- true", 125, "orchestrator");
    home.refuses("shell ../x", 125, "is not NAME");
    home.refuses("shell a", 125, "orchestrator");
}

#[test]
fn status_and_stop_start_nothing() {
    let home = Home::new();
    let run = |line| outcome(home.command(line).env_remove("TORPOR_SOCKET"));
    let (status, stop) = (run("status --json"), run("stop --json"));
    assert_eq!((status.status, status.stdout.as_str()), (1, ""));
    assert!(status.stderr.contains("no orchestrator runs"));
    assert_eq!((stop.status, stop.stdout.as_str()), (0, "[]\n"));
    assert_eq!(std::fs::read_dir(&home.0).unwrap().count(), 0);
}

#[test]
fn without_a_terminal_rm_fails_and_names_yes() {
    Home::new().refuses("rm a", 1, "--yes");
}

#[test]
fn a_bad_configuration_is_a_failure_that_names_the_file_and_the_key() {
    let home = Home::new();
    std::fs::write(home.0.path().join("config.toml"), "[defaults]\nmemroy = \"1GiB\"\n").unwrap();
    assert!(home.refuses("ls", 1, "config.toml").contains("memroy"));
    home.refuses("ls --config missing.toml", 1, "missing.toml");
}

#[test]
fn completions_know_the_verbs() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(Home::new().run(&format!("completions {shell}")).stdout.contains("hibernate"), "{shell}");
    }
}

#[test]
fn a_closed_pipe_is_a_quiet_success() {
    for line in ["--help", "completions bash", "stop --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let Outcome { status, stderr, .. } = outcome(Home::new().command(line).stdout(writer));
        assert_eq!((status, stderr.as_str()), (0, ""), "{line}");
    }
}

#[test]
fn every_verb_has_a_manual_page_with_its_examples() {
    let home = Home::new();
    assert_eq!(home.run("man pages/man1").status, 0);
    let page =
        |name: &str| std::fs::read_to_string(home.0.path().join(format!("pages/man1/{name}.1"))).unwrap();
    assert!(page("torpor").contains("torpor\\-hibernate(1)"));
    assert!(
        page("torpor-fork").contains("\\-\\-count")
            && page("torpor-fork").contains(".SH EXAMPLES\n.nf\ntorpor fork")
    );
    assert!(page("torpor-image-import").contains("\\-\\-replace"));
    home.refuses("man pages/man1/torpor.1/below", 1, "cannot write to");
}

#[test]
fn replay_needs_no_orchestrator_and_refuses_a_malformed_trace_with_its_line() {
    let home = Home::new();
    let trace = home.0.path().join("calls.csv");
    std::fs::write(&trace, "agent,seconds\na,0\na,10\na,410\nb,5\nb,4000\n").unwrap();
    let report: serde_json::Value =
        serde_json::from_str(&home.run("replay calls.csv --idle auto --json").stdout).unwrap();
    assert_eq!([&report["calls"], &report["slow_calls"], &report["captures"]], [5, 1, 4]);
    assert_eq!(report["against"]["slow_calls"], 2);
    assert!(report["memory_hours"].as_f64() < report["against"]["memory_hours"].as_f64());
    let words = home.run("replay calls.csv").stdout;
    let assumption = format!("assumes that standby holds {} of", report["standby_memory_fraction"]);
    assert!(words.starts_with("A replay of 5 calls by 2 agents") && words.contains(&assumption), "{words}");

    std::fs::write(&trace, "agent,seconds\na,0\na,later\n").unwrap();
    home.refuses("replay calls.csv", 1, "calls.csv: line 3: \"later\" is not a number");
    home.refuses("replay /dev/zero", 1, "is larger than 32 MiB");
    home.refuses("replay absent.csv", 1, "cannot open absent.csv");
}
