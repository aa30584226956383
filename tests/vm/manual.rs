//! The commands that the README and the manual show.
//!
//! Each page's `sh` blocks run in order, in a new home. Those marked `sh host` need root, systemd or the
//! internet, so only their use of `torpor` is checked.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::common::*;
use crate::stand_ins::path_with_torpor;

/// The one page that needs an image with Python.
const GUIDE: &str = "docs/agents.md";

fn pages() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = files_under(&root.join("docs")).into_iter().chain([root.join("README.md")]);
    files.map(|it| (it.display().to_string(), std::fs::read_to_string(it).unwrap())).collect()
}

fn blocks(page: &str, kind: &str) -> String {
    page.split("```").filter_map(|block| block.strip_prefix(kind)?.strip_prefix('\n')).collect()
}

fn run(home: &Home, script: &str) {
    // A configuration file that a page writes gets the same time-outs as the home's own.
    let script = format!(
        r#"torpor() {{
            if [ "$1" = --config ] && [ -f "$2" ] && ! grep -q timeouts "$2"; then echo '{PATIENT_TIMEOUTS}' >> "$2"; fi
            command torpor "$@"
        }}
        {script}"#
    );
    let mut shell = Command::new("bash");
    shell.args(["-exo", "pipefail", "-c", &script]).envs(home.environment()).env("PATH", path_with_torpor());
    let output = shell.current_dir(home.scratch("")).stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_commands_that_it_shows_run() {
    let pages = pages().into_iter().filter(|(path, _)| !path.ends_with(GUIDE));
    let scripts =
        Vec::from_iter(pages.map(|(_, page)| blocks(&page, "sh")).filter(|script| !script.is_empty()));
    assert!(scripts.len() > 3);
    scripts.iter().for_each(|script| run(&Home::new(), script));
}

#[test]
fn the_guide_leads_from_an_image_to_a_working_agent() {
    let Some(rootfs) = crate::coding_agent::debian_rootfs() else {
        return skip_loudly("the Debian image needs mmdebstrap, or TORPOR_TEST_ROOTFS");
    };
    let (_, guide) = pages().into_iter().find(|(path, _)| path.ends_with(GUIDE)).unwrap();
    let home = Home::new();
    // The guide takes this image from a registry.
    home.ok(&["image", "import", "python", rootfs.to_str().unwrap()]);
    run(&home, &blocks(&guide, "sh"));
}

#[test]
fn its_other_commands_parse_and_its_links_lead_somewhere() {
    let (home, pages) = (Home::new(), pages());
    for (path, page) in pages {
        for line in blocks(&page, "sh host").replace("\\\n", "").lines() {
            let line = line.split(['#', '|', '>']).next().unwrap().split(" -- ").next().unwrap();
            let as_the_service =
                line.strip_prefix("sudo -u torpor").and_then(|rest| rest.split_once(" torpor "));
            let arguments = line.strip_prefix("torpor ").or(as_the_service.map(|(_, arguments)| arguments));
            arguments.iter().for_each(|arguments| run(&home, &format!("torpor {arguments} --help")));
        }
        let targets = page.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|it| !it.starts_with("https://")) {
            let (file, heading) = target.split_once('#').unwrap_or((target, ""));
            let file =
                if file.is_empty() { path.clone().into() } else { Path::new(&path).with_file_name(file) };
            let has_heading = || {
                let text = std::fs::read_to_string(&file).unwrap().to_lowercase().replace('\'', "");
                text.lines()
                    .filter_map(|it| it.strip_prefix('#'))
                    .any(|it| it.trim_start_matches('#').trim().replace(' ', "-") == heading)
            };
            assert!(file.exists() && (heading.is_empty() || has_heading()), "{path} links to {target}");
        }
    }
}
