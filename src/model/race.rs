//! Best of N: the request, each attempt's result, and the rule that picks the winner.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Name, Vm, word_enum};

pub const MAX_ATTEMPTS: u32 = 256;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RaceRequest {
    pub count: u32,
    /// The command that each fork runs as its attempt.
    pub argv: Vec<String>,
    /// A shell line, run in each fork after its attempt.
    pub judge: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    /// The time limit for each attempt, and again for its judge.
    pub timeout_ms: Option<u64>,
    /// The forks are named PREFIX-1, PREFIX-2, ...
    pub prefix: Option<Name>,
    #[serde(default)]
    pub inherit_egress: bool,
    /// End the race as soon as one attempt passes.
    #[serde(default)]
    pub first: bool,
    /// The caller who may remove the winner without being an operator. The server sets it.
    #[serde(skip)]
    pub owner: Option<String>,
}

word_enum! {
    RaceEgress {
        Closed = "closed",
        Inherited = "inherited",
        Namespace = "namespace",
    }
}

word_enum! {
    Verdict {
        Passed = "passed",
        Failed = "failed",
        TimedOut = "timed_out",
        /// Its fork did not wake, or was lost on the way.
        Error = "error",
        /// Another attempt passed first.
        Stopped = "stopped",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Race {
    pub egress: RaceEgress,
    /// The fork that was kept.
    pub winner: Option<Vm>,
    /// The attempts, in order of index.
    pub attempts: Vec<Attempt>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attempt {
    /// The attempt's number, counted from 1.
    pub index: u32,
    pub vm: Name,
    pub verdict: Verdict,
    pub won: bool,
    pub score: Option<f64>,
    pub exit_code: Option<i32>,
    pub judge_exit_code: Option<i32>,
    /// The time from the race's start until this attempt was judged.
    pub seconds: f64,
    /// The end of the attempt's output, unescaped. `judge_output` is the same for its judge.
    pub output: String,
    pub judge_output: String,
    pub error: Option<String>,
}

impl Attempt {
    pub fn new(index: u32, vm: Name) -> Self {
        Self {
            index,
            vm,
            verdict: Verdict::Stopped,
            won: false,
            score: None,
            exit_code: None,
            judge_exit_code: None,
            seconds: 0.0,
            output: String::new(),
            judge_output: String::new(),
            error: None,
        }
    }

    /// Whether this attempt takes the lead from one that finished earlier. Having no score ranks below
    /// any score.
    pub fn beats(&self, leader: Option<&Self>) -> bool {
        self.verdict == Verdict::Passed && leader.is_none_or(|leader| self.score > leader.score)
    }
}

/// The number that stands alone on the last line of a judge's stdout.
pub fn score_in(stdout: &str) -> Option<f64> {
    stdout.trim_end().lines().next_back()?.trim().parse().ok().filter(|score: &f64| score.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finite_number_alone_on_the_last_line_is_a_score() {
        let printed = ["ok\n 12.5\r\n\n", "-3", "7\nok", "ran 5", "nan", "inf", ""];
        assert_eq!(printed.map(score_in), [Some(12.5), Some(-3.0), None, None, None, None, None]);
    }

    #[test]
    fn the_highest_passing_score_wins_and_a_tie_goes_to_the_first() {
        let winner = |results: &[(Verdict, Option<f64>)]| {
            let attempts = (1..).zip(results).map(|(index, &(verdict, score))| Attempt {
                verdict,
                score,
                ..Attempt::new(index, Name::default())
            });
            let leader =
                attempts.fold(
                    None,
                    |leader, attempt| if attempt.beats(leader.as_ref()) { Some(attempt) } else { leader },
                );
            leader.map(|attempt| attempt.index)
        };
        use Verdict::{Failed, Passed};
        assert_eq!(winner(&[(Failed, Some(9.0))]), None);
        assert_eq!(winner(&[(Failed, None), (Passed, None), (Passed, None)]), Some(2));
        assert_eq!(
            winner(&[(Passed, None), (Passed, Some(-1.0)), (Passed, Some(-1.0)), (Failed, Some(9.0))]),
            Some(2)
        );
    }
}
