//! Commands that ask for something first, and the requests that their answers become.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::{Step, approvals, jobs, may_change, refuse, settings, targets};
use crate::model::lifecycle::Verb;
use crate::model::*;
use crate::tui::command::Command;
use crate::tui::dialog::{Dialog, Field, Form, Purpose, Scroll, Target};
use crate::tui::message::Call;
use crate::tui::requests::{Request, VmRequest};
use crate::tui::state::{State, View};

/// Runs the command if it is one of this file's.
pub fn run(state: &mut State, command: Command, argument: Option<&str>) -> Option<Step> {
    Some(match command {
        Command::New => create(state, argument),
        Command::Fork => fork(state, argument),
        Command::Retain => retain(state, argument),
        Command::Recover => recover(state, argument),
        Command::Prune => prune(state, argument),
        _ => return None,
    })
}

pub fn form(title: String, verb: &'static str, fields: Vec<Field>, purpose: Purpose) -> Form {
    Form {
        title,
        verb,
        about: String::new(),
        fields,
        focus: 0,
        error: None,
        purpose,
        scroll: Scroll::default(),
        approving: None,
    }
}

/// An argument from the prompt answers the first field, and the others keep their defaults.
pub fn open(state: &mut State, mut form: Form, argument: Option<&str>) -> Step {
    let Some(argument) = argument else {
        state.dialog = Some(Dialog::Form(Box::new(form)));
        return Ok(Vec::new());
    };
    form.fields[0].set(argument);
    submit(state, form)
}

pub fn create(state: &mut State, name: Option<&str>) -> Step {
    let defaults = &state.defaults;
    let other_backends = if state.data.is_emulated() {
        "as configured, or gvisor: faster, but not a VM"
    } else {
        "as configured, or firecracker, qemu or gvisor"
    };
    let fields = vec![
        Field::new("Name", "NAME or NAMESPACE/NAME"),
        Field::new("Image", Name::default()),
        Field::new("Memory", defaults.memory),
        Field::new("CPUs", defaults.cpus),
        Field::new("Disk", defaults.disk),
        Field::new("Idle", defaults.idle),
        Field::new("Retain", defaults.retain),
        Field::new("Labels", "none, or KEY=VALUE ..."),
        Field::new("Run", "nothing, or a shell line"),
        Field::new("Env", "none, or KEY=VALUE ..."),
        Field::new("Secrets", "none, or credentials' names"),
        Field::new("Backend", other_backends),
    ];
    open(state, form("New VM".into(), "create", fields, Purpose::Create), name)
}

pub fn fork(state: &mut State, count: Option<&str>) -> Step {
    let snapshot = match targets::snapshots(state)[..] {
        [] => None,
        [snapshot] => Some(snapshot.id.clone()),
        _ => return refuse("a fork starts from one snapshot, and several are marked"),
    };
    if count.is_some() {
        targets::steady(state)?;
    }
    let vms = targets::changed_by(state, Verb::Fork, false)?;
    let from = snapshot.as_ref().map(|id| format!(" from {id}")).unwrap_or_default();
    let title = format!("Fork {}{from}", targets::describe(&vms));
    let fields = vec![
        Field::new("How many", 1),
        Field::new("Prefix", "the parent's name"),
        Field::new("Asleep", "no"),
    ];
    open(
        state,
        Form { about: names(&vms), ..form(title, "fork", fields, Purpose::Fork(vms, snapshot)) },
        count,
    )
}

pub fn retain(state: &mut State, duration: Option<&str>) -> Step {
    if duration.is_some() {
        targets::steady(state)?;
    }
    let vms = targets::changed_by(state, Verb::Retain, false)?;
    let (retain, renew) = match targets::one_vm(state) {
        Ok(vm) => (vm.retain.to_string(), if vm.renew { "yes" } else { "no" }),
        Err(_) => ("unchanged".into(), "unchanged"),
    };
    let title = format!("Retention of {}", targets::describe(&vms));
    let fields = vec![Field::new("Keep for", retain), Field::new("Renew", renew)];
    let about = format!("How long it may sleep before it expires: 12h, 30d, forever. {}", names(&vms));
    open(state, Form { about, ..form(title, "set", fields, Purpose::Retain(vms)) }, duration)
}

pub fn recover(state: &mut State, name: Option<&str>) -> Step {
    let vms = targets::changed_by(state, Verb::Recover, false)?;
    let [vm] = &vms[..] else {
        if name.is_some() {
            return refuse("several VMs cannot take one name");
        }
        let request = VmRequest::Recover(RecoverRequest::default());
        return jobs::start(state, vms.iter().map(|target| target.call(request.clone())).collect());
    };
    let fields = vec![Field::new("As", &vm.name)];
    open(state, form(format!("Recover {}", vm.name), "recover", fields, Purpose::Recover(vm.clone())), name)
}

pub fn prune(state: &mut State, keep: Option<&str>) -> Step {
    let fields = vec![Field::new("Keep", "all, and only reclaim dead space")];
    let about = "How many of each VM's snapshots to keep. What would go is listed first.".into();
    open(state, Form { about, ..form("Prune snapshots".into(), "go on", fields, Purpose::Prune) }, keep)
}

pub fn names(vms: &[Target]) -> String {
    let names: Vec<&str> = vms.iter().map(|target| target.name.as_str()).take(50).collect();
    if vms.len() == 1 { String::new() } else { text::shorten(&names.join(", "), 200).into_owned() }
}

/// A form with a fault stays open, with what was typed.
pub fn submit(state: &mut State, mut form: Form) -> Step {
    match may_change(state).and_then(|()| calls(state, &mut form)) {
        Ok(calls) => {
            if let [Call { request: Request::Create(new), .. }] = &calls[..] {
                state.awaited = Some(FullName { namespace: new.namespace.clone(), name: new.name.clone() });
                state.show(View::Fleet);
            }
            approvals::after_form(state, form);
            jobs::start(state, calls)
        }
        Err(error) => open(state, Form { error: Some(error), ..form }, None),
    }
}

fn calls(state: &State, form: &mut Form) -> Result<Vec<Call>> {
    let each =
        |vms: &[Target], request: VmRequest| vms.iter().map(|target| target.call(request.clone())).collect();
    Ok(match form.purpose.clone() {
        Purpose::Create => {
            let free_name = |name: &str| {
                let name: FullName = name.parse()?;
                match state
                    .data
                    .vms
                    .values()
                    .find(|vm| vm.state != VmState::Removed && vm.full_name() == name)
                {
                    Some(_) => refuse(format!("{name} exists already")),
                    None => Ok(name),
                }
            };
            let name = form.read("Name", free_name)?.ok_or_else(|| Error::invalid("a VM needs a name"))?;
            let request = CreateRequest {
                name: name.name.clone(),
                namespace: name.namespace.clone(),
                image: form.read("Image", str::parse)?,
                backend: form.read("Backend", str::parse)?,
                memory: form.read("Memory", str::parse)?,
                cpus: form.read("CPUs", |typed| number(typed, u8::MAX))?,
                disk: form.read("Disk", str::parse)?,
                idle: form.read("Idle", str::parse)?,
                retain: form.read("Retain", str::parse)?,
                labels: form.read("Labels", labels)?.unwrap_or_default(),
                run: form.read("Run", |typed| Ok(typed.to_owned()))?,
                env: form.read("Env", labels)?.unwrap_or_default(),
                credentials: form
                    .read("Secrets", |typed| typed.split_whitespace().map(str::parse).collect())?
                    .unwrap_or_default(),
                ..CreateRequest::default()
            };
            vec![Call { subject: name.to_string(), request: Request::Create(request) }]
        }
        Purpose::Fork(vms, snapshot) => {
            let request = ForkRequest {
                count: Some(form.read("How many", |typed| number(typed, MAX_FORKS_AT_ONCE))?.unwrap_or(1)),
                prefix: form.read("Prefix", str::parse)?,
                hibernated: form.read("Asleep", yes_or_no)?.unwrap_or(false),
                snapshot,
                ..ForkRequest::default()
            };
            each(&vms, VmRequest::Fork(request))
        }
        Purpose::Retain(vms) => {
            let mut request = RetainRequest {
                retain: form.read("Keep for", str::parse)?,
                renew: form.read("Renew", yes_or_no)?,
            };
            if request == RetainRequest::default() {
                let [vm] = &vms[..] else { return Err(Error::invalid("give a duration, such as 30d")) };
                request.retain = state.data.vms.get(&vm.id).map(|vm| vm.retain);
            }
            each(&vms, VmRequest::Retain(request))
        }
        Purpose::Recover(vm) => {
            vec![vm.call(VmRequest::Recover(RecoverRequest { name: form.read("As", str::parse)? }))]
        }
        Purpose::Prune => {
            let keep = form.read("Keep", |typed| number(typed, 1_000_000))?;
            let request = PruneRequest { keep, dry_run: keep.is_some(), ..PruneRequest::default() };
            vec![Call { subject: "the store".into(), request: Request::Prune(request) }]
        }
        Purpose::Set(vms) => each(&vms, VmRequest::Set(Box::new(settings::set_request(form)?))),
        Purpose::Race(vm) => vec![vm.call(VmRequest::Race(settings::race_request(form)?))],
        Purpose::Deny(ids) => approvals::denials(state, &ids, form.text("Reason"))?,
        Purpose::Amend(id) => vec![approvals::amendment(state, &id, form)?],
        Purpose::Note(_) => Vec::new(),
        Purpose::Approve(id, revision) => vec![approvals::approval_from(state, &id, revision, form)?],
    })
}

impl Form {
    /// What was typed in a field, unless it was left empty.
    pub fn text(&self, label: &str) -> Option<String> {
        let field = self.fields.iter().find(|field| field.label == label)?;
        Some(field.value().to_owned()).filter(|typed| !typed.is_empty())
    }

    /// Absent when the field was left empty. A fault moves the focus to it.
    pub fn read<T>(&mut self, label: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let found = self
            .fields
            .iter()
            .enumerate()
            .find(|(_, field)| field.label == label && !field.value().is_empty());
        found.map(|(index, field)| parse(field.value()).inspect_err(|_| self.focus = index)).transpose()
    }
}

pub fn number<T: FromStr + PartialOrd + From<u8> + std::fmt::Display>(typed: &str, most: T) -> Result<T> {
    let number = typed.parse().ok().filter(|number| *number >= T::from(1) && *number <= most);
    number.ok_or_else(|| Error::invalid(format!("{} is not a number from 1 to {most}", text::quote(typed))))
}

fn yes_or_no(typed: &str) -> Result<bool> {
    match typed.to_lowercase().as_str() {
        "y" | "yes" | "true" => Ok(true),
        "n" | "no" | "false" => Ok(false),
        _ => Err(Error::invalid(format!("{} is neither yes nor no", text::quote(typed)))),
    }
}

pub fn labels(typed: &str) -> Result<BTreeMap<String, String>> {
    typed.split([' ', ',']).filter(|pair| !pair.is_empty()).map(text::key_value).collect()
}
