//! Programs that run another command: `sudo`, `xargs`, `ssh`, `find -exec` and their like.

use super::command::Call;
use super::judge::{Judge, Reach, Stream, UNKNOWN_TEXT};
use super::paths::file_name;
use super::rule::{Language, Runs};
use super::words::assignment;
use crate::model::Risk;

impl Judge<'_> {
    pub fn wrapper(&mut self, runs: Runs, call: &Call) -> Stream {
        let was_remote = self.is_remote;
        let was_in_container = self.is_in_container;
        self.is_remote |= call.rule.remote || (call.rule.container && self.uses_remote_engine(call));
        self.is_in_container |= call.rule.container;
        // A `cd` on another machine or in a container does not move the commands that follow here.
        let directories = (call.rule.remote || call.rule.container).then(|| self.directories.clone());
        let mut inner = call.inner;
        while let [first, rest @ ..] = inner {
            match assignment(first) {
                Some((name, value)) if runs == Runs::Command => self.assign(name, value),
                _ if first == "--" || first == "-" => {}
                _ => break,
            }
            inner = rest;
        }
        let output = match runs {
            Runs::Find => self.find(call),
            Runs::Xargs => self.xargs(call),
            Runs::Line if inner.is_empty() => {
                self.code_from(Language::Shell, call.input, &call.name);
                Stream::Unknown
            }
            Runs::Line => self.line(&inner.join(" "), call.input),
            Runs::Package => self.package(call, inner),
            Runs::Launcher => self.launcher(call, inner),
            Runs::Command => self.command(inner, call.input),
        };
        self.is_remote = was_remote;
        self.is_in_container = was_in_container;
        if let Some(directories) = directories {
            self.directories = directories;
        }
        output
    }

    /// Whether a container command is told to use another engine than the guest's own.
    fn uses_remote_engine(&self, call: &Call) -> bool {
        let variables = ["DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST"];
        let mut engines = call.args.values(&["-H", "--host", "--context"]);
        engines.extend(variables.iter().filter_map(|name| self.variables.get(*name)).map(String::as_str));
        engines.iter().any(|engine| !engine.is_empty() && !engine.starts_with("unix:"))
    }

    fn package(&mut self, call: &Call, inner: &[String]) -> Stream {
        let Some((package, arguments)) = inner.split_first() else { return Stream::Unknown };
        let name =
            package.rsplit_once('@').map(|(name, _)| name).filter(|name| !name.is_empty()).unwrap_or(package);
        if name.contains(':') {
            self.unseen(Reach::Anywhere, package);
        }
        self.rate_command(&[&[name.to_owned()], arguments].concat(), call.input)
    }

    fn launcher(&mut self, call: &Call, inner: &[String]) -> Stream {
        let Some((path, arguments)) = inner.split_first() else { return Stream::Unknown };
        if path.contains('/') || [".py", ".js", ".ts", "artisan"].iter().any(|ending| path.ends_with(ending))
        {
            self.name_script(path);
            self.note(Risk::Medium, Reach::Guest, path, "runs the project's own code");
        }
        self.rate_command(&[&[file_name(path).to_owned()], arguments].concat(), call.input)
    }

    fn xargs(&mut self, call: &Call) -> Stream {
        if call.inner.is_empty() {
            return Stream::Unknown;
        }
        let marker = call
            .args
            .values(&["-I", "--replace"])
            .pop()
            .or(call.args.find(&["-i", "--replace"]).map(|_| "{}"));
        let mut feeds = match call.input {
            Stream::Names(roots) => roots.iter().map(|root| format!("{root}/*")).collect(),
            _ => vec![UNKNOWN_TEXT.to_owned()],
        };
        if let Stream::Text(text) = call.input {
            feeds.extend(text.lines().take(8).map(String::from));
        }
        for feed in feeds {
            let argv = match marker.filter(|marker| !marker.is_empty()) {
                Some(marker) => self.filled(call.inner, marker, &feed),
                None if call.args.find(&["-0", "-d"]).is_some() => [call.inner, &[feed]].concat(),
                None => call.inner.iter().cloned().chain(feed.split_whitespace().map(String::from)).collect(),
            };
            self.name_program(&argv);
            self.for_many_files(&argv, &call.name);
        }
        Stream::Unknown
    }

    fn find(&mut self, call: &Call) -> Stream {
        let all = call.args.all;
        let leading = all.iter().skip_while(|arg| matches!(arg.as_str(), "-H" | "-L" | "-P"));
        let mut roots: Vec<String> =
            leading.take_while(|arg| !arg.starts_with(['-', '(', '!'])).cloned().collect();
        if roots.is_empty() {
            roots.push(".".into());
        }
        if self.may_find_private_files(&roots, all) {
            // What is found stands as `root/*`, so this root shows how deep the search goes.
            roots.push("/proc/*".into());
        }
        let mut rest = all.iter();
        while let Some(arg) = rest.next() {
            let argv: Vec<String> = match arg.as_str() {
                "-delete" => vec!["rm".into(), "{}".into()],
                "-exec" | "-execdir" | "-ok" | "-okdir" => {
                    rest.by_ref().take_while(|word| !matches!(word.as_str(), ";" | "+")).cloned().collect()
                }
                "-name" | "-iname" | "-path" | "-ipath" | "-regex" | "-printf" => {
                    rest.next();
                    continue;
                }
                _ => continue,
            };
            if arg != "-delete" {
                self.name_program(&argv);
            }
            for root in &roots {
                let argv = self.filled(&argv, "{}", &format!("{root}/*"));
                self.for_many_files(&argv, &format!("find {arg}"));
            }
        }
        Stream::Names(roots)
    }

    fn filled(&mut self, argv: &[String], marker: &str, value: &str) -> Vec<String> {
        let growth = argv.iter().map(|word| word.len() + word.matches(marker).count() * value.len()).sum();
        if self.spend(growth) {
            argv.iter().map(|word| word.replace(marker, value)).collect()
        } else {
            Vec::new()
        }
    }

    /// Rates a command that runs on each file that a search finds. Removing them all is a recursive delete.
    fn for_many_files(&mut self, argv: &[String], part: &str) {
        if let [program, paths @ ..] = argv
            && matches!(file_name(program), "rm" | "unlink")
        {
            let paths = paths.iter().filter(|path| !path.starts_with('-'));
            let reach = paths.map(|path| self.reach_of(path)).max().unwrap_or(Reach::Directory);
            self.note(Risk::High, reach, part, "deletes every file that it finds");
        }
        self.rate_command(argv, &Stream::Empty);
    }
}
