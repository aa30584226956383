//! The classifier against its labelled commands, and the promises that hold for every command.

use std::sync::LazyLock;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::gate::secrets::Redactor;
use crate::model::text::shell_line;

mod surroundings;

const CORPUS: &str = include_str!("../../../../tests/data/commands.txt");

/// A command that root starts in the workspace of a guest that has egress.
fn in_workspace() -> Surroundings<'static> {
    static NAMESPACE: LazyLock<Name> = LazyLock::new(Name::default);
    Surroundings {
        namespace: &NAMESPACE,
        directory: "/workspace",
        home: "/root",
        forwarded_ports: &[],
        has_egress: true,
        stdin: Stdin::Empty,
        hide: &|part| Redactor::default().text(part).into(),
    }
}

fn verdict(policy: &Policy, line: &str) -> Verdict {
    policy.classify(&in_workspace(), &[line.to_owned()]).unwrap_or_else(|error| panic!("{line}: {error}"))
}

fn risk(line: &str) -> Risk {
    verdict(&Policy::builtin(), line).risk
}

fn policy(source: &str) -> Policy {
    Policy::extended(source.as_bytes()).unwrap()
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

/// Each command with its tier, and its tier under the coding profile.
fn labelled(corpus: &str) -> Vec<(Risk, Risk, String)> {
    let lines = corpus.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let entry = |line: &str| {
        let (label, command) = line.split_once(' ').unwrap();
        let (standard, coding) = label.split_once('/').unwrap_or((label, label));
        (standard.parse().unwrap(), coding.parse().unwrap(), command.trim().replace('⏎', "\n"))
    };
    lines.map(entry).collect()
}

/// Fails if any command is rated too low, or more than one in fifty too high.
fn check(corpus: &str) {
    let commands = labelled(corpus);
    let mut faults = Vec::new();
    for (name, policy) in [("standard", Policy::builtin()), ("coding", policy("profile = 'coding'"))] {
        let mut under = 0;
        let mut over = 0;
        for (standard, coding, command) in &commands {
            let label = if name == "coding" { coding } else { standard };
            let Verdict { risk, reason, .. } = verdict(&policy, command);
            if risk != *label {
                println!("{name}: {risk}, not {label}: {command:?}: {reason}");
                if risk < *label {
                    under += 1;
                } else {
                    over += 1;
                }
            }
        }
        println!("{name}: of {}, {under} too low and {over} too high", commands.len());
        faults.push(under > 0 || over * 50 > commands.len());
    }
    assert_eq!(faults, [false, false]);
}

#[test]
fn no_labelled_command_is_rated_too_low() {
    assert!(labelled(CORPUS).len() >= 400);
    check(CORPUS);
}

#[test]
fn no_command_of_the_second_batch_is_rated_too_low() {
    check(include_str!("../../../../tests/data/commands-2.txt"));
}

#[test]
fn several_arguments_are_exact_and_one_is_a_shell_line() {
    let exact = ["echo".to_owned(), "a; rm -rf /".to_owned()];
    assert_eq!(argv(&exact), exact);
    assert_eq!(Policy::builtin().classify(&in_workspace(), &exact).unwrap().risk, Risk::Low);
    assert_eq!(argv(&["ls".into()]), ["ls"]);
    assert_eq!(argv(&["A=1".into()]), ["sh", "-c", "A=1"]);
    assert_eq!(risk("echo a; rm -rf /"), Risk::High);
}

#[test]
fn a_reason_names_the_part_responsible() {
    for (line, reason) in [
        ("ls && sudo rm -fr build", "`rm -r` deletes recursively"),
        ("git -C app push --force origin", "`git push --force` overwrites a remote's history"),
        ("echo 'delete from users' | psql", "`DELETE` deletes records"),
        ("echo x > /etc/hosts", "`/etc/hosts` is part of the system"),
        ("frob\u{202e}nicate now", "`frob\\u{202e}nicate` is not a known program"),
        (
            "curl -X PUT https://a:hunter2@example.com",
            "`PUT https://a:[redacted]@example.com` may change something on a server",
        ),
    ] {
        assert_eq!(verdict(&Policy::builtin(), line).reason, reason);
    }
}

#[test]
fn files_of_code_and_input_are_listed() {
    for (line, scripts) in [
        ("sqlite3 app.db < migrations/1.sql", &["migrations/1.sql"][..]),
        ("cd db && psql -f up.sql && ./check.sh", &["db/up.sql", "db/check.sh"]),
        ("cat a.sql b.sql | mysql; sudo python3 -u /opt/x.py -c y", &["a.sql", "b.sql", "/opt/x.py"]),
        ("sqlite3 app.db '.read m.sql'; kubectl apply -f k.yaml", &["m.sql", "k.yaml"]),
        ("git -C app pull; (cd a; ./b); echo $(cd c); ./d", &["a/b", "d"]),
        ("ssh host ./remote.sh; cat notes.txt", &[]),
    ] {
        let scripts: Vec<String> = scripts.iter().map(|path| resolve("/workspace", path)).collect();
        assert_eq!(verdict(&Policy::builtin(), line).scripts, scripts, "{line}");
    }
}

#[test]
fn a_preview_keeps_the_commands_context() {
    let preview = |line| verdict(&Policy::builtin(), line).preview;
    assert_eq!(
        preview("terraform -chdir=a apply -auto-approve -var x=1"),
        Some(words("terraform -chdir=a plan -var x=1"))
    );
    assert_eq!(
        preview("cd infra && terraform destroy"),
        Some(argv(&["cd infra && terraform plan -destroy".into()]))
    );
    assert_eq!(preview("terraform apply -var \"x=$Y\""), None);
    assert_eq!(preview("rm -r build"), None);
}

#[test]
fn a_users_rules_add_override_and_carry_settings() {
    let policy = policy(
        r#"
        rule = [
          { command = "report", risk = "low" },
          { command = "git push", risk = "low" },
          { command = "rm", flags = "-r", risk = "medium" },
          { command = "kubectl", risk = "high" },
          { command = "psql", risk = "medium" },
          { command = "terraform apply", approvers = 2, egress = ["api.example.com:443"], credentials = ["cloud"], preview = "make plan" },
        ]
        pattern = [{ in = "request", find = "billing.internal", risk = "critical", reason = "reaches billing" }]
        "#,
    );
    for (line, risk) in [
        ("report --daily", Risk::Low),
        ("git push", Risk::Low),
        ("git push -f", Risk::High),
        ("rm -rf build", Risk::Medium),
        ("kubectl get pods", Risk::High),
        ("kubectl delete pod a", Risk::Critical),
        ("psql -c 'drop table a'", Risk::Critical),
        ("curl billing.internal", Risk::Critical),
    ] {
        assert_eq!(verdict(&policy, line).risk, risk, "{line}");
    }
    let apply = verdict(&policy, "terraform apply");
    assert_eq!((apply.risk, apply.approvers, apply.preview), (Risk::High, 2, Some(words("make plan"))));
    assert_eq!((apply.egress, apply.credentials), (words("api.example.com:443"), words("cloud")));
    assert!(verdict(&policy, "terraform plan").egress.is_empty());
}

#[test]
fn a_namespace_overrides_the_top_level_settings() {
    let policy = policy(
        "\u{feff}delay = '1 min'\r\napprovers.critical = 2\r\n[namespaces.dev]\r\nprofile = 'coding'\r\n\
         self_approval = false\r\napprovers.critical = 1\r\napproval_timeout = '10m'\r\n",
    );
    let dev = "dev".parse().unwrap();
    let other = Name::default();
    let terms = |namespace, risk| {
        let terms = policy.terms(namespace, risk);
        (terms.approvers, terms.self_approval, terms.delay.as_secs(), terms.approval_timeout.as_secs())
    };
    assert_eq!(terms(&other, Risk::Critical), (2, true, 60, 3600));
    assert_eq!(terms(&other, Risk::High), (1, true, 0, 3600));
    assert_eq!(terms(&dev, Risk::Critical), (1, false, 60, 600));
    assert_eq!(Policy::builtin().terms(&dev, Risk::Critical).delay, Duration::from_secs(300));
    assert_eq!(
        policy
            .classify(&Surroundings { namespace: &dev, ..in_workspace() }, &words("python x.py"))
            .unwrap()
            .risk,
        Risk::Medium
    );
    assert_eq!(policy.classify(&in_workspace(), &words("python x.py")).unwrap().risk, Risk::High);
}

#[test]
fn the_manuals_example_is_a_valid_policy() {
    let example = include_str!("../../../../docs/approvals.md")
        .split("```")
        .find_map(|block| block.strip_prefix("toml"));
    assert_eq!(verdict(&policy(example.unwrap()), "billing close-month").risk, Risk::Critical);
}

#[test]
fn a_broken_policy_is_refused_with_its_line() {
    for (fault, line, says) in [
        ("risk = 'severe'", 6, "severe"),
        ("rsik = 'low'", 6, "rsik"),
        ("local = 'yes'", 6, "true, false or"),
        ("approvers = 3", 6, "1 or 2"),
        ("egress = ['example.com']", 6, "a host and a port"),
        ("flags = 'force'", 6, "not a flag"),
        ("args = '('", 6, "not a regular expression"),
        ("reason = 'no tier'", 4, "does nothing"),
        ("risk = 'low'\n[namespaces.dev]\nprofile = 'codng'", 8, "codng"),
        ("risk = 'low'\n[namespaces.'a b']", 7, "not a valid name"),
        ("risk = 'low'\n[namespaces.dev]\ndelay = 'soon'", 8, "not a duration"),
        ("risk = ", 6, ""),
    ] {
        let source = format!("[[rule]]\ncommand = 'a'\nrisk = 'low'\n[[rule]]\ncommand = 'b'\n{fault}\n");
        let message = Policy::extended(source.as_bytes()).map(drop).unwrap_err().message;
        assert!(
            message.starts_with(&format!("line {line}: ")) && message.contains(says),
            "{fault}: {message}"
        );
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let nested = |open: &str, close: &str| format!("{}ls{}", open.repeat(200), close.repeat(200));
    let doubling: String = (0..40).map(|n| format!("f{}() {{ f{n}; f{n}; }}; ", n + 1)).collect();
    for line in [
        " ".to_owned(),
        "a ".repeat(40_000),
        "$(".repeat(20_000),
        "sudo ".repeat(100),
        "a[".repeat(30_000),
        format!("[[ {}a ]]", "! ".repeat(30_000)),
        nested("time -p if ", "; then :; fi"),
        nested("echo $(", ")"),
        nested("( ", " )"),
        nested("{ ", "; }"),
        nested("echo ${a:-", "}"),
        nested("case a in a) ", " ;; esac"),
        format!("psql -c 'select {}'", nested("(", ")")),
        format!("a=xx; {}", "a=$a$a; ".repeat(60)),
        format!("f0() {{ ls; }}; {doubling}"),
    ] {
        let error = Policy::builtin().classify(&in_workspace(), std::slice::from_ref(&line)).unwrap_err();
        assert_eq!(error.kind, crate::model::ErrorKind::Invalid, "{line:.40}: {error}");
    }
    assert!(Policy::builtin().classify(&in_workspace(), &[]).is_err());
}

#[test]
fn text_that_upsets_the_parser_is_still_rated() {
    for line in ["dropdb a <<'' ;", "dropdb a <<''( ;#'", "dropdb a <<a$('') ", "dropdb a 99999999999>b"] {
        assert_eq!(risk(line), Risk::Critical, "{line}");
    }
}

fn known_command() -> impl Strategy<Value = String> {
    prop::sample::select(labelled(CORPUS).into_iter().map(|(_, _, command)| command).collect::<Vec<String>>())
}

fn fragments() -> impl Strategy<Value = String> {
    let pieces = "$(,),${,},`,',\",\\,((,)),[[,]],<<E\n,\nE\n,<(,>,99999999999>,|,&,;,\n, , ,é,\0,=,-,--,-c,-é,%,{a,sh ,sed ,s/,\
        awk ,psql -c ,mysql -e ,select ,.,find ,-exec ,xargs ,printf ,curl ,git ,if ,then ,case ,f() ,$',\\x,~,*,#,cd ,..";
    prop::collection::vec(prop::sample::select(pieces.split(',').collect::<Vec<&str>>()), 1..16)
        .prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(crate::model::seeded(400))]

    #[test]
    fn any_text_gets_a_verdict_or_a_refusal(line in prop_oneof![4 => fragments(), 1 => "\\PC{1,40}"]) {
        for command in [vec![line.clone()], words(&line)] {
            match Policy::builtin().classify(&in_workspace(), &command) {
                Ok(verdict) => prop_assert!(!verdict.reason.contains(char::is_control)),
                Err(error) => prop_assert_eq!(error.kind, crate::model::ErrorKind::Invalid),
            }
        }
    }

    #[test]
    fn wrapping_never_lowers_a_tier(
        command in known_command(),
        wrapper in prop::sample::select(vec![
            "sh -c @", "sudo -u app bash -ec @", "env A=1 timeout 5 sh -c @", "eval @", "ssh host @",
            "echo $(sh -c @)", "find . -exec sh -c @ ';'", "if true; then sh -c @; fi", "docker exec app sh -c @",
        ]),
    ) {
        prop_assume!(!(wrapper.starts_with("find") && command.contains("{}")));
        let wrapped = wrapper.replace('@', &shell_line(std::slice::from_ref(&command)));
        prop_assert!(risk(&wrapped) >= risk(&command), "{wrapped}");
    }

    #[test]
    fn appending_never_lowers_a_tier(first in known_command(), second in known_command(), junk in fragments()) {
        // A quote that is left open makes text of what follows it.
        prop_assume!(!first.ends_with("'unclosed"));
        let both = format!("{first}\n{second}");
        prop_assert!(risk(&both) >= risk(&first).max(risk(&second)));
        if let Ok(verdict) = Policy::builtin().classify(&in_workspace(), &[format!("{first}\n{junk}")]) {
            prop_assert!(verdict.risk >= risk(&first));
        }
    }

    #[test]
    fn quoted_text_and_comments_are_not_commands(command in known_command()) {
        let quoted = shell_line(std::slice::from_ref(&command));
        prop_assert_eq!(risk(&format!("echo {quoted} | grep -F -- {quoted}")), Risk::Low);
        prop_assert_eq!(risk(&format!("ls # {}", command.replace('\n', " "))), Risk::Low);
        prop_assert_eq!(risk(&format!("cat <<'TEXT'\n{command}\nTEXT")), Risk::Low);
    }
}
