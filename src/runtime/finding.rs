//! One line of `doctor`'s report.

use serde::Serialize;

use crate::model::{Result, word_enum};

word_enum! {
    Verdict {
        Ok = "ok",
        /// Torpor works without it.
        Note = "note",
        /// No VM can be created until it is mended.
        Problem = "problem",
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub name: String,
    pub verdict: Verdict,
    pub detail: String,
    pub hint: Option<String>,
}

pub fn finding(name: &str, outcome: Result<String>, if_failed: Verdict) -> Finding {
    match outcome {
        Ok(detail) => Finding { name: name.into(), verdict: Verdict::Ok, detail, hint: None },
        Err(error) => {
            Finding { name: name.into(), verdict: if_failed, detail: error.message, hint: error.hint }
        }
    }
}
