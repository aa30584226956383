//! What the screen looks like: every view and dialog, at every size, on every kind of terminal.

use ratatui::style::{Color, Modifier};

use super::*;
use crate::tui::theme::BUILT_IN;

fn narrow_and_wide(console: &mut Console) -> String {
    let screens = [(80, 24), (140, 36)].map(|size| {
        console.size = size;
        console.screen()
    });
    screens.join("\n\n")
}

#[test]
fn each_view_and_dialog_looks_as_recorded() {
    for (name, keys) in SCENES {
        insta::assert_snapshot!(*name, narrow_and_wide(&mut scene(keys)), keys);
    }
}

#[test]
fn an_empty_fleet_says_how_to_make_a_vm() {
    let mut console = Console::over(fixtures::fleet(Vec::new()));
    insta::assert_snapshot!("empty", narrow_and_wide(&mut console));
}

#[test]
fn an_error_is_shown_with_what_is_safe_and_what_to_try() {
    let mut console = scene("j h");
    let error = Error::exhausted("cannot hibernate coder-17: the snapshot needs 412 MiB and 96 MiB is free")
        .safe("coder-17 is still running and nothing was lost")
        .hint("torpor hibernate --cold report-9");
    console.answer("coder-17", Err(error));
    insta::assert_snapshot!("error", narrow_and_wide(&mut console));
    console.press("m");
    insta::assert_snapshot!("messages", narrow_and_wide(&mut console));
}

#[test]
fn a_guest_log_is_shown_as_text() {
    let mut console = scene("j l");
    let log = "Linux version 6.1\r\n\x1b[2J\tready\r\n".into();
    assert_eq!(console.state.feed(), Some(Feed::GuestLog(fixtures::vm_id(2))));
    console.feed(News::GuestLog(log));
    insta::assert_snapshot!("guest_log", narrow_and_wide(&mut console));
}

#[test]
fn every_view_and_dialog_draws_at_every_size() {
    for (_, keys) in SCENES {
        let mut console = scene(keys);
        for width in [0, 1, 2, 3, 5, 8, 12, 13, 17, 24, 31, 45, 79] {
            for height in [0, 1, 2, 3, 5, 6, 8, 11, 22] {
                console.size = (width, height);
                assert_eq!(console.draw().0.area, Rect::new(0, 0, width, height));
            }
        }
    }
}

#[test]
fn without_unicode_or_colour_the_screen_is_plain_ascii_and_still_tells_things_apart() {
    let plain = Theme::built_in("dark", Abilities { palette: Palette::None, unicode: false }).unwrap();
    for (name, keys) in SCENES {
        let mut console = scene(keys);
        console.state.theme = plain.clone();
        for cell in console.draw().0.content {
            assert!(cell.symbol().is_ascii() && cell.fg == Color::Reset && cell.bg == Color::Reset, "{name}");
        }
    }
    let mut console = scene("j");
    console.state.theme = plain;
    assert!(console.draw().0[(5, 6)].modifier.contains(Modifier::REVERSED));
    insta::assert_snapshot!("ascii", console.screen());
}

#[test]
fn every_cell_has_both_of_its_colours_so_a_light_terminal_changes_nothing() {
    for (theme, _) in BUILT_IN {
        for palette in [Palette::Basic, Palette::Indexed] {
            let theme = Theme::built_in(theme, Abilities { palette, unicode: true }).unwrap();
            for keys in ["j", "4", "6", "a a"] {
                let mut console = scene(keys);
                console.state.theme = theme.clone();
                for cell in console.draw().0.content {
                    let is_shown = |color| match color {
                        Color::Reset | Color::Rgb(..) => false,
                        Color::Indexed(_) => palette == Palette::Indexed,
                        _ => true,
                    };
                    assert!(
                        is_shown(cell.fg) && is_shown(cell.bg) && cell.fg != cell.bg,
                        "{}: {cell:?}",
                        theme.name
                    );
                }
            }
        }
    }
}

#[test]
fn wide_characters_escape_sequences_and_a_huge_line_leave_the_frame_intact() {
    let hostile = format!("\x1b[2J\x07\u{202e}日本語👩‍👩‍👧 e\u{301}\r\n{}", "字x".repeat(45_000));
    let mut vm = fixtures::running(1, "a");
    (vm.reason, vm.warnings) = (Some(hostile.clone()), vec![hostile.clone()]);
    vm.labels.insert(hostile.clone(), hostile.clone());
    vm.refused =
        vec![RefusedEgress { host: hostile.clone(), reason: hostile.clone(), ..fixtures::refusal("a") }];
    let mut evidence = fixtures::evidence();
    let (run, file) = (&mut evidence.dry_run, &mut evidence.scripts[0]);
    (run.stdout, run.summary, run.connections) = (hostile.clone(), hostile.clone(), vec![hostile.clone()]);
    (file.path, run.changes.files[0].diff) = (hostile.clone(), Some(hostile.clone()));
    let action = Action { evidence: Some(evidence), ..fixtures::request(1, &vm, "high", &hostile) };
    let logs = vec![fixtures::log(1, LogLevel::Warn, &hostile)];
    let mut console = Console::over(Overview { actions: vec![action], logs, ..fixtures::fleet(vec![vm]) });
    for keys in ["1", "A", "esc esc enter", "l", "6", "m", "2", "J", "enter", "G", "]", "]", "G", "j j", "a"]
    {
        console.press(keys);
        console.feed(News::GuestLog(hostile.clone()));
        console.change(Change::Warning(Notice { vm_id: None, message: hostile.clone() }));
        for row in console.screen().lines() {
            assert_eq!(text::escape(row), row, "after {keys}");
            assert!(row.width() <= 80, "after {keys}: {row}");
            assert!(
                !row.starts_with('│') || (row.ends_with('│') && row.width() == 80),
                "after {keys}: {row}"
            );
        }
    }
    console.shows(r"\x1b[2J\x07\u{202e}日本語");
}

#[test]
fn the_demo_has_a_caption_and_leaves_the_view_to_a_viewer_who_is_using_it() {
    let mut console = Console::busy();
    let cues = [
        Cue::Step { number: 2, of: 8, title: "Idle, it goes to sleep" },
        Cue::Say(
            "Nobody needs coder, so SLEEPS IN runs down. Its memory, processes and disk become one snapshot."
                .into(),
        ),
        Cue::Quote("coder counts 41".into()),
        Cue::Select(fixtures::vm_id(2)),
        Cue::Waits(true),
    ];
    cues.into_iter().for_each(|cue| drop(console.send(Message::Cue(cue))));
    insta::assert_snapshot!("demo", narrow_and_wide(&mut console));
    assert_eq!(console.press("h"), [], "the selection has only just moved");

    let show =
        |console: &mut Console| drop(console.send(Message::Cue(Cue::Show(crate::tui::state::View::Usage))));
    show(&mut console);
    console.hides("Namespaces");
    assert_eq!(console.press("right"), [Effect::Next]);
    show(&mut console);
    console.shows("Namespaces");
}
