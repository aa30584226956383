//! Forms that change a living VM, or race it.

use super::forms::{self, form, labels, number};
use super::{Step, refuse, targets};
use crate::model::lifecycle::Verb;
use crate::model::*;
use crate::tui::command::Command;
use crate::tui::dialog::{Field, Form, Purpose, Target};
use crate::tui::state::State;

const OTHERS_NAMED: usize = 3;

/// Runs the command if it is one of this file's.
pub fn run(state: &mut State, command: Command, argument: Option<&str>) -> Option<Step> {
    Some(match command {
        Command::Race => race(state),
        Command::Set => set(state, argument),
        Command::Allow => allow(state, argument),
        _ => return None,
    })
}

pub fn set(state: &mut State, idle: Option<&str>) -> Step {
    if idle.is_some() {
        targets::steady(state)?;
    }
    let vms = targets::changed_by(state, Verb::Set, false)?;
    let fields = vec![
        Field::new("Idle", targets::one_vm(state).map_or("unchanged".into(), |vm| vm.idle.to_string())),
        Field::new("Capture", "how often, or never"),
        Field::new("Publish", "HOSTPORT:GUESTPORT ..."),
        Field::new("Unpublish", "HOSTPORT ..."),
        Field::new("Allow", "HOST:PORT ..."),
        Field::new("Disallow", "HOST:PORT ..."),
        Field::new("Labels", "KEY=VALUE ..."),
    ];
    let title = format!("Change {}", targets::describe(&vms));
    let about = format!("What is left empty stays as it is. {}", forms::names(&vms));
    forms::open(state, Form { about, ..form(title, "change", fields, Purpose::Set(vms)) }, idle)
}

/// The guest chooses what is refused last, so the rule is shown, and fixed, before it is allowed.
pub fn allow(state: &mut State, rule: Option<&str>) -> Step {
    if rule.is_some() {
        targets::steady(state)?;
    }
    let vm = targets::one_vm(state)?;
    targets::allows(vm, Verb::Set)?;
    let (target, mut field) = (Target::of(vm), Field::new("Allow", "HOST:PORT"));
    let mut about = String::new();
    if let Some((last, others)) = vm.refused.split_last() {
        field.set(&last.rule.to_string());
        let (host, why) = (text::shorten(&last.host, 100), text::shorten(&last.reason, 200));
        about = format!("It was last refused {host}:{}: {why}.", last.port);
        let others =
            Vec::from_iter(others.iter().rev().take(OTHERS_NAMED).map(|refused| refused.rule.to_string()));
        if !others.is_empty() {
            about += &format!(" Before that: {}.", text::shorten(&others.join(", "), 200));
        }
    } else if rule.is_none() {
        let key = state.keymap.label(Command::Set);
        return refuse(format!("{} has been refused nothing; {key} changes its rules", target.name));
    }
    let title = format!("Let {} reach a host?", target.name);
    forms::open(state, Form { about, ..form(title, "allow", vec![field], Purpose::Set(vec![target])) }, rule)
}

pub fn set_request(form: &mut Form) -> Result<SetRequest> {
    fn each<T>(form: &mut Form, label: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
        let all = |typed: &str| typed.split([' ', ',']).filter(|word| !word.is_empty()).map(&parse).collect();
        Ok(form.read(label, all)?.unwrap_or_default())
    }
    let request = SetRequest {
        idle: form.read("Idle", str::parse)?,
        checkpoint_every: form.read("Capture", str::parse)?,
        publish: each(form, "Publish", str::parse)?,
        unpublish: each(form, "Unpublish", |typed| number(typed, u16::MAX))?,
        allow: each(form, "Allow", str::parse)?,
        disallow: each(form, "Disallow", str::parse)?,
        labels: form.read("Labels", labels)?.unwrap_or_default(),
        ..SetRequest::default()
    };
    if request == SetRequest::default() { Err(Error::invalid("that changes nothing")) } else { Ok(request) }
}

pub fn race(state: &mut State) -> Step {
    let vm = targets::one_vm(state)?;
    targets::allows(vm, Verb::Fork)?;
    let fields = vec![
        Field::new("Command", "a shell line, run in each fork"),
        Field::new("Judge", "a shell line that passes or fails it"),
        Field::new("How many", 2),
    ];
    let (title, purpose) = (format!("Race {}", vm.full_name()), Purpose::Race(Target::of(vm)));
    let about = "The forks have no network. The best one is kept, and the others are removed.".into();
    forms::open(state, Form { about, ..form(title, "race", fields, purpose) }, None)
}

pub fn race_request(form: &mut Form) -> Result<RaceRequest> {
    let mut line = |label| form.read(label, |typed| Ok(typed.to_owned()));
    let (Some(command), Some(judge)) = (line("Command")?, line("Judge")?) else {
        return Err(Error::invalid("a race needs a command and a judge"));
    };
    Ok(RaceRequest {
        count: form.read("How many", |typed| number(typed, MAX_ATTEMPTS))?.unwrap_or(2),
        argv: vec!["sh".into(), "-c".into(), command],
        judge,
        ..RaceRequest::default()
    })
}
