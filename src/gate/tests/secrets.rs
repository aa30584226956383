//! No secret reaches a lasting or sent record, however it is quoted, and a decider's view is exact.

use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;

use super::{at, drafted, prepared_with};
use crate::fleet::Fingerprints;
use crate::gate::evidence::{Captured, redacted_script};
use crate::gate::records::*;
use crate::gate::secrets::Redactor;
use crate::model::text::shell_line;
use crate::model::*;

/// Every secret has these at its ends and nothing else does, so that a leak of either end is noticed.
const MARKS: [&str; 2] = ["Zq7x", "9Wkv"];

#[derive(Debug, Clone)]
struct Case {
    secret: String,
    /// Whether Torpor handed it out. Otherwise only the words before it give it away.
    is_credential: bool,
    command: Vec<String>,
}

fn quoted(text: &str, style: usize) -> String {
    match style % 3 {
        0 => format!("'{}'", text.replace('\'', r"'\''")),
        1 => format!(
            "\"{}\"",
            text.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$").replace('`', r"\`")
        ),
        _ => shell_line(&[text.to_owned()]),
    }
}

fn any_case() -> impl Strategy<Value = Case> {
    let uses = prop::sample::select(vec![
        "PASSWORD=@ make",
        "export API_KEY=@",
        "deploy --token @ --now",
        "deploy --password=@",
        "mysql -u root -p@ shop",
        "redis-cli -a @ ping",
        "echo client_secret: @ >> notes",
    ]);
    let others =
        || prop::sample::select(vec!["ls -l", "echo \"it's\"", "cd 'a b'", "rm -r old", "wc < a | sort"]);
    let parts =
        ("[a-zA-Z0-9 +/=!#%&*;|<>()é-]{0,12}", any::<bool>(), uses, others(), others(), 0..3usize, 0..6usize);
    parts.prop_map(|(middle, is_credential, usage, before, after, style, wrapping)| {
        let secret = format!("{}{middle}{}", MARKS[0], MARKS[1]);
        // A credential needs no word before it.
        let usage = if is_credential && style != 1 { "send @" } else { usage };
        let line = format!("{before}; {} && {after}", usage.replace('@', &quoted(&secret, style)));
        let command = match wrapping {
            0 => vec![line],
            1 => vec!["sh".into(), "-c".into(), line],
            2 => vec![
                "env".into(),
                format!("TOKEN={secret}"),
                "deploy".into(),
                "--password".into(),
                secret.clone(),
            ],
            style => vec![format!("bash -c {}", quoted(&line, style))],
        };
        Case { secret, is_credential, command }
    })
}

fn leaks(what: &impl serde::Serialize) -> bool {
    let text = serde_json::to_string(what).unwrap();
    MARKS.iter().any(|mark| text.contains(mark))
}

proptest! {
    #![proptest_config(crate::model::seeded(300))]

    #[test]
    fn no_secret_is_kept_or_sent_and_a_decider_sees_exactly_what_would_run(case in any_case()) {
        let Case { secret, is_credential, command } = case;
        let mut credentials = Fingerprints::default();
        if is_credential {
            credentials.extend(credentials.of(secret.as_bytes()));
        }
        let redactor = Redactor::new(Arc::new(credentials));
        let line = if let [line] = command.as_slice() { line.clone() } else { shell_line(&command) };
        let request = ActRequest {
            command,
            compensate: Some(format!("undo --token {}", quoted(&secret, 0))),
            reason: Some(format!("the user said to use {secret}")),
            risk: Some(Risk::High),
            ..ActRequest::default()
        };
        let mut record = drafted(request, redactor.clone()).unwrap();
        // Some of the commands are critical, which only adds steps that carry no text.
        record.action.risk = Risk::High;
        record.action.approvals_needed = 1;
        record.terms.delay = Duration::ZERO;

        // Its script holds the secret, and prints it with nothing around it.
        let lasting = record.redactor(redactor);
        let script = Script { path: "/workspace/deploy".into(), text: Some(format!("echo {secret}\n")), ..Script::default() };
        let mut printed = Captured::default();
        printed.push(OutputStream::Stdout, secret.as_bytes());
        let finished = |end| Step::Finished(Box::new(Outcome { end, stdout: printed.stdout.redacted(&lasting), ..Outcome::default() }));
        let steps = [
            prepared_with(vec![script.clone()], vec![redacted_script(&script, &lasting)]),
            Step::Approve { by: "ada".into(), revision: 1, confirm: None, note: Some(lasting.text(&secret)), scope: Default::default() },
            Step::Launch { epoch: 0, snapshot: None },
            finished(End::Exited(0)),
            Step::Compensate { by: "ada".into(), epoch: 0 },
            finished(End::Exited(0)),
        ];
        for step in steps {
            let before = record.clone();
            let note = take_step(&mut record, step, at(Duration::ZERO)).unwrap().unwrap();
            prop_assert!(!leaks(&audit_entry(&record, note, None).into_bounded()));
            prop_assert!(!leaks(&message_for(&before, &record).map(|message| message.data)));
            let public = record.view(Audience::Anyone);
            prop_assert!(!leaks(&public) && public.hidden_bytes > 0, "{public:#?}");
            if !public.state.has_ended() {
                let exact = record.view(Audience::Decider);
                prop_assert_eq!(&exact.command, &line);
                prop_assert_eq!(exact.evidence.unwrap().scripts, std::slice::from_ref(&script));
            }
        }
        prop_assert!(!leaks(&record));
    }
}
