//! The review page: every script, diff and output of a request can be found and read.

use ratatui::style::Modifier;

use super::approvals::asked;
use super::*;
use crate::present::fixtures::{alarming, evidence_of, script, surprising, tidy};

fn reviewing(action: Action) -> Console {
    let mut console = asked(action);
    console.press("2 enter");
    console
}

fn search(console: &mut Console, wanted: &str) {
    console.press("/");
    console.enter(wanted);
}

fn library_feed(revision: u32) -> Feed {
    Feed::Script { action: fixtures::action_id(1), revision, path: "/usr/lib/python3/shutil.py".into() }
}

#[test]
fn the_page_looks_as_recorded_on_a_small_and_a_large_screen() {
    let scenes = [
        ("script", alarming(), "] ]"),
        ("diff", alarming(), "/ l i m i t enter n"),
        ("ran", surprising(), "g"),
    ];
    for (name, action, keys) in scenes {
        let mut console = reviewing(action);
        console.press(keys);
        let small = console.screen();
        console.size = (200, 50);
        insta::assert_snapshot!(name, format!("{small}\n\n{}", console.screen()), keys);
    }
}

#[test]
fn the_page_draws_at_every_size() {
    let mut console = reviewing(alarming());
    for keys in ["g", "j", "] ]", "/ o s enter", "G", "a"] {
        for size in [(0, 0), (1, 1), (3, 7), (9, 8), (12, 9), (30, 6), (79, 12), (80, 24)] {
            console.size = size;
            console.press(keys);
            assert_eq!(console.draw().0.area, Rect::new(0, 0, size.0, size.1));
        }
    }
}

#[test]
fn the_next_file_key_goes_from_the_scripts_to_the_deletion_and_into_folded_folders() {
    let mut console = reviewing(tidy());
    for text in ["rename_all", "rm -f data/*.db", "deleted /workspace/data/customers.db", "+LIMIT = 0"] {
        console.hides(text);
        console.press("]");
        console.shows(text);
    }
    console.press("[ [");
    console.shows("rm -f data/*.db");
}

#[test]
fn enter_opens_a_folded_group_and_folds_it_again() {
    let mut console = reviewing(tidy());
    console.press(&["j"; 20].join(" "));
    console.hides("  settings.toml");
    console.press("enter");
    console.shows("  settings.toml");
    console.press("j enter");
    console.hides("  settings.toml");
}

#[test]
fn a_search_goes_through_names_and_texts_in_both_directions_and_round_the_ends() {
    let mut console = reviewing(tidy());
    search(&mut console, ".DB");
    for (keys, place, text) in [
        ("g", "1/2", "rm -f data"),
        ("n", "2/2", "48 MiB"),
        ("n", "1/2", "rm -f data"),
        ("N", "2/2", "48 MiB"),
    ] {
        console.press(keys);
        console.shows(&format!("{place} /.db"));
        console.shows(text);
    }
}

#[test]
fn every_match_in_view_is_highlighted() {
    let mut console = reviewing(tidy());
    search(&mut console, "limit");
    let buffer = console.draw().0;
    let body = (2..20).flat_map(|y| (30..80).map(move |x| (x, y))).map(|position| &buffer[position]);
    let marked = body.filter(|cell| cell.modifier.contains(Modifier::REVERSED)).map(|cell| cell.symbol());
    assert_eq!(marked.collect::<String>(), "limitLIMIT");
}

#[test]
fn n_creates_a_vm_again_once_the_search_has_ended() {
    let mut console = reviewing(tidy());
    search(&mut console, "limit");
    console.press("esc n");
    console.shows("New VM");
}

#[test]
fn a_match_deep_in_a_line_of_megabytes_is_brought_into_view() {
    let mut action = tidy();
    let filler = "x".repeat(1 << 20);
    evidence_of(&mut action).scripts[3].text = Some(format!("{filler}\n{filler};wipe;{filler}"));
    let mut console = reviewing(action);
    search(&mut console, "wipe");
    assert!(console.screen().replace(['│', '┆', ' ', '\n'], "").contains(";wipe;"));
}

#[test]
fn a_library_is_fetched_only_when_it_is_opened() {
    let mut console = reviewing(tidy());
    assert_eq!(console.state.feed(), None);
    search(&mut console, "shutil");
    assert_eq!(console.state.feed(), Some(library_feed(1)));
    console.feed(News::Script(script(
        "/usr/lib/python3/shutil.py",
        ScriptKind::Library,
        Some("def rmtree():"),
    )));
    console.shows("def rmtree():");
    assert_eq!(console.state.feed(), None);
}

#[test]
fn a_library_that_cannot_be_fetched_says_why() {
    let mut console = reviewing(tidy());
    search(&mut console, "shutil");
    console.send(Message::Fed(library_feed(1), Err(Error::failed("its snapshot has gone"))));
    console.shows("its snapshot has gone");
}

#[test]
fn new_evidence_drops_the_text_that_was_fetched_for_the_old() {
    let mut console = reviewing(tidy());
    search(&mut console, "shutil");
    console.feed(News::Script(script("/usr/lib/python3/shutil.py", ScriptKind::Library, Some("old text"))));
    console.change_action(Action { revision: 2, ..tidy() });
    search(&mut console, "shutil");
    assert_eq!(console.state.feed(), Some(library_feed(2)));
}

#[test]
fn the_end_of_running_output_stays_in_view_as_it_grows() {
    let running = |lines: usize| {
        let stdout = (1..=lines).map(|number| format!("step {number}\n")).collect();
        Action {
            state: ActionState::Running,
            started_at: Some(fixtures::at(-5)),
            stdout,
            evidence: None,
            ..tidy()
        }
    };
    let mut console = reviewing(running(50));
    console.press("] G");
    console.change_action(running(90));
    console.shows("stdout (so far)");
    console.shows("step 90");
}

#[test]
fn closing_the_page_returns_to_the_dialog_that_opened_it() {
    let mut console = asked(tidy());
    assert_eq!(console.press("a a d ] y"), []);
    console.shows("rename_all");
    assert_eq!(requests(console.press("esc G y")), [approval(1, None)]);
}
