//! The verb `race`: best of N forks.

use std::process::ExitCode;

use clap::{Args, value_parser};

use super::output::{self, or_absent};
use super::progress::Progress;
use super::table::table;
use super::{Invocation, Verb};
use crate::model::units::Span;
use crate::model::{self, *};

/// Fork a VM, try a command in each fork, and keep the best
///
/// Each attempt gets TORPOR_RACE_INDEX, from 1, and TORPOR_RACE_COUNT. The judge then runs in the same
/// fork, and passes it by exiting with 0. If its last line is a number the highest wins, and otherwise the
/// first to pass. The winner stays as a VM of its own. The original is never changed, and Ctrl-C leaves
/// no fork behind. The exit status is 1 if none passes.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor race coder --count 5 --judge 'make test' -- sh -c 'git apply fix-$TORPOR_RACE_INDEX.patch'
  torpor race coder --count 3 --judge ./score.sh --timeout 10m --inherit-egress -- ./agent.py")]
pub struct Race {
    /// The VM to fork
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// How many attempts to make
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_ATTEMPTS)))]
    count: u32,
    /// A shell line that judges an attempt
    #[arg(long, value_name = "CMD")]
    judge: String,
    /// Kill an attempt, or its judge, after this long
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    timeout: Option<Span>,
    /// Stop the other attempts as soon as one passes
    #[arg(long)]
    first: bool,
    /// Give the forks the original's egress; each may then repeat its side effects
    #[arg(long)]
    inherit_egress: bool,
    /// Name the forks PREFIX-1, PREFIX-2, ... [default: the original's name]
    #[arg(long)]
    prefix: Option<Name>,
    /// The directory to run the attempts and the judge in
    #[arg(long, short = 'w', value_name = "DIRECTORY")]
    cwd: Option<String>,
    /// Set an environment variable; may be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = text::key_value)]
    env: Vec<(String, String)>,
    /// The attempt: a program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Verb for Race {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { vm, count, judge, timeout, first, inherit_egress, prefix, cwd, env, command: argv } = self;
        let env = env.into_iter().collect();
        let timeout_ms = timeout.map(|span| span.0.as_millis() as u64);
        let request = RaceRequest {
            count,
            argv,
            judge,
            env,
            cwd,
            timeout_ms,
            prefix,
            inherit_egress,
            first,
            owner: None,
        };
        let client = call.connect().await?;
        let id = client.vm(&vm).await?.id;
        let mut changes = client.changes().await?;
        let egress = if inherit_egress {
            "inherited"
        } else {
            "closed, unless its namespace lets forks keep its rules"
        };
        output::note(format!(
            "racing {} of {vm}, with egress {egress}",
            output::count(count as usize, "fork")
        ));
        let progress = Progress::spinner("waiting for the attempts");
        let show_progress = async {
            while let Ok(event) = changes.next().await {
                match event.change {
                    Change::Progress(update) if update.vm_id.as_ref() == Some(&id) => {
                        progress.show(&update.message);
                    }
                    _ => {}
                }
            }
            std::future::pending::<std::convert::Infallible>().await
        };
        let race = tokio::select! {
            race = client.race(&vm, &request) => race?,
            never = show_progress => match never {},
        };
        drop(progress);
        call.report(&race, describe)?;
        match race.winner {
            Some(_) => Ok(ExitCode::SUCCESS),
            None => Err(Error::failed("no attempt passed")
                .safe(format!("{vm} was not changed, and its forks are gone"))
                .hint("--json, which shows more of what each printed")),
        }
    }
}

fn describe(race: &model::Race) -> String {
    let rows = race.attempts.iter().map(|attempt| {
        let words = [attempt.error.as_deref().unwrap_or_default(), &attempt.judge_output, &attempt.output];
        let last_line = words.into_iter().find_map(|printed| printed.trim().lines().next_back());
        [
            attempt.index.to_string(),
            attempt.vm.to_string(),
            if attempt.won { "won".into() } else { attempt.verdict.as_str().replace('_', " ") },
            or_absent(attempt.score),
            or_absent(attempt.exit_code),
            or_absent(attempt.judge_exit_code),
            or_absent((attempt.verdict != Verdict::Stopped).then(|| format!("{:.1}s", attempt.seconds))),
            or_absent(last_line.map(|line| text::shorten(line, 100))),
        ]
    });
    let results = table(["INDEX", "FORK", "RESULT", "SCORE", "EXIT", "JUDGE", "TIME", "LAST LINE"], rows);
    let kept =
        race.winner.as_ref().map(|vm| format!("\nkept {}, with egress {}", vm.full_name(), race.egress));
    results + &kept.unwrap_or_default()
}
