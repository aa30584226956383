//! The `:` prompt, which runs any command by name.

use crossterm::event::KeyCode;

use super::{Step, targets};
use crate::model::filter::Kind;
use crate::model::text::natural;
use crate::model::{Error, LogLevel, SIGNALS, VmState, text};
use crate::tui::command::{self, Command, Direction};
use crate::tui::dialog::Prompt;
use crate::tui::keymap::Key;
use crate::tui::state::State;
use crate::tui::theme;

const MOST_COMPLETIONS: usize = 100;

pub fn edit(state: &mut State, prompt: &mut Prompt, key: Key) {
    let count = prompt.completions.len();
    let chosen = match key.code {
        KeyCode::Tab if count > 0 => prompt.chosen.map_or(0, |chosen| (chosen + 1) % count),
        KeyCode::BackTab if count > 0 => (prompt.chosen.unwrap_or(0) + count - 1) % count,
        KeyCode::Up | KeyCode::Down => {
            let direction = if key.code == KeyCode::Up { Direction::Previous } else { Direction::Next };
            if let Some(line) = state.command_history.step(direction) {
                prompt.field.set(line);
            }
            return complete(state, prompt);
        }
        _ => {
            prompt.field.edit(key);
            return complete(state, prompt);
        }
    };
    prompt.field.set(&prompt.completions[chosen]);
    prompt.chosen = Some(chosen);
}

pub fn complete(state: &mut State, prompt: &mut Prompt) {
    let typed = prompt.field.input.value().trim_start();
    let mut lines: Vec<String> = match typed.split_once(' ') {
        None => command::all().map(|spec| spec.name.to_owned()).collect(),
        Some((name, _)) => {
            let arguments =
                command::named(name).map(|spec| arguments(state, spec.command)).unwrap_or_default();
            arguments.iter().map(|argument| format!("{name} {argument}")).collect()
        }
    };
    lines.retain(|line| line.starts_with(typed));
    lines.truncate(MOST_COMPLETIONS);
    prompt.completions = lines;
    prompt.chosen = None;
}

pub fn arguments(state: &mut State, command: Command) -> Vec<String> {
    match command {
        Command::Sort => {
            let titles = state.list().map(|list| list.titles()).unwrap_or_default();
            titles.iter().map(|title| title.to_lowercase().replace(' ', "-")).collect()
        }
        Command::Theme => theme::BUILT_IN.iter().map(|(name, _)| name.to_string()).collect(),
        Command::Level => LogLevel::ALL.iter().map(ToString::to_string).collect(),
        Command::Filter => {
            let mut terms = Vec::new();
            for key in state.list().map_or(&[][..], |list| list.keys()) {
                match key.kind {
                    Kind::Word(words) => {
                        terms.extend(words().iter().map(|word| format!("{}:{word}", key.name())))
                    }
                    Kind::Searched | Kind::Text | Kind::Whole => terms.push(format!("{}:", key.name())),
                    _ => terms.push(key.name().to_owned()),
                }
            }
            terms
        }
        Command::Namespace => {
            state.data.summary.namespaces.keys().map(ToString::to_string).chain(["all".into()]).collect()
        }
        Command::Context => state.contexts.clone(),
        Command::SavedView => state.views.keys().map(ToString::to_string).collect(),
        Command::Signal => SIGNALS.map(|(name, _)| name.to_owned()).into(),
        Command::Allow => {
            let refused = targets::one_vm(state).into_iter().flat_map(|vm| vm.refused.iter().rev());
            refused.map(|refused| refused.rule.to_string()).collect()
        }
        Command::Goto => {
            let listed = state.data.vms.values().filter(|vm| vm.state != VmState::Removed);
            let mut names: Vec<String> = listed.map(|vm| vm.full_name().to_string()).collect();
            names.sort_by(|a, b| natural(a, b));
            names
        }
        _ => Vec::new(),
    }
}

pub fn submit(state: &mut State, line: &str) -> Step {
    let (name, argument) =
        line.split_once(' ').map_or((line, None), |(name, rest)| (name, Some(rest.trim())));
    if name.is_empty() {
        return Ok(Vec::new());
    }
    let begun: Vec<_> = command::all().filter(|spec| spec.name.starts_with(name)).collect();
    let spec = match (command::named(name), &begun[..]) {
        (Some(spec), _) | (None, &[spec]) => spec,
        (None, []) => {
            let error = Error::invalid(format!("there is no command {}", text::quote(name)));
            let harmless = command::all().filter(|spec| !spec.command.is_destructive());
            let nearest = text::nearest(name, harmless.map(|spec| spec.name));
            return Err(nearest.into_iter().fold(error, Error::hint));
        }
        (None, _) => {
            let names: Vec<&str> = begun.iter().map(|spec| spec.name).collect();
            return Err(Error::invalid(format!("{name} could be {}", names.join(" or "))));
        }
    };
    if argument.is_some() && spec.argument.is_none() {
        return Err(Error::invalid(format!("{} takes no argument", spec.name))
            .hint("select a VM first, with :goto NAME"));
    }
    super::run(state, spec.command, argument)
}
