//! `torpor demo`, as a presenter drives it, and the pictures that are recorded from it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::SMALL;
use crate::common::{Home, eventually};
use crate::picture::{self, Film};
use crate::terminal::Terminal;

const NEXT: &str = "\x1b[C";
const THEMES: [&str; 4] = ["dark", "light", "high-contrast", "colour-blind"];

/// A user's own home, and the directory in which the demo makes its.
fn homes() -> (Home, PathBuf) {
    let mut home = Home::new();
    let temporary = home.scratch("tmp");
    std::fs::create_dir(&temporary).unwrap();
    home.env.push(("TMPDIR".into(), temporary.to_str().unwrap().into()));
    (home, temporary)
}

fn names(directory: &Path) -> Vec<String> {
    std::fs::read_dir(directory).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect()
}

/// The number after some words on the screen.
fn number_after(terminal: &Terminal, words: &str) -> u64 {
    let screen = terminal.screen().contents();
    let rest = screen.split_once(words).unwrap_or_else(|| panic!("{words:?} is not in\n{screen}")).1;
    rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[test]
fn the_demo_tells_its_story_step_by_step_on_real_guests_and_leaves_nothing_behind() {
    let (home, temporary) = homes();
    let mut terminal = Terminal::open(&home.command(&["demo", "--step"]), SMALL, true);
    let go_on = |terminal: &mut Terminal, from: &str| {
        terminal.wait_for(&[from, "goes on"]);
        assert!(!terminal.screen().contents().contains("left out"), "{}", terminal.screen().contents());
        terminal.press(NEXT);
    };
    terminal.wait_for(&["coder counts"]);
    go_on(&mut terminal, "1/8");
    terminal.wait_for(&["▶ coder", "○ hibernated"]);
    go_on(&mut terminal, "2/8");
    terminal.wait_for(&["3/8", "goes on"]);
    assert_eq!(number_after(&terminal, "and said "), number_after(&terminal, "slept at ") + 1);
    go_on(&mut terminal, "3/8");
    terminal.wait_for(&["At best, hot: "]);
    assert!(!terminal.screen().contents().contains("not seen"), "{}", terminal.screen().contents());
    go_on(&mut terminal, "4/8");
    terminal.wait_for(&["3 hibernated", "mem 0 B"]);
    go_on(&mut terminal, "5/8");
    terminal.wait_for(&["won with"]);
    go_on(&mut terminal, "6/8");
    terminal.wait_for(&["scraper", "· expired"]);
    go_on(&mut terminal, "7/8");

    terminal.wait_for(&["Both wait for your key"]);
    terminal.wait_for(&["Approvals(2)"]);
    terminal.press("gj\r");
    terminal.wait_for(&["Edits", "1 modified: schema.sql"]);
    terminal.press("/+  currency\r");
    terminal.wait_for(&["modified /workspace/schema.sql"]);
    terminal.wait_for(&["+  currency TEXT NOT NULL"]);
    terminal.press("2a");
    terminal.wait_for(&["Approve this command?"]);
    terminal.press("Gy");
    terminal.wait_for(&["✓ succeeded"]);
    terminal.press("2a");
    terminal.wait_for(&["Approve this request?"]);
    terminal.wait_for(&["POST http://pay.example", "/v1/refunds"]);
    terminal.wait_for(&["amount = 4000"]);
    terminal.press("Gybilling-bot\r");
    terminal.wait_for(&["That is Torpor"]);
    terminal.wait_for(&["C compensate"]);
    terminal.press("Cy");
    terminal.wait_for(&["✓ compensated"]);

    terminal.press("q");
    terminal.wait_for_exit();
    assert_eq!((names(&temporary), home.processes()), (vec![], vec![]));
    assert_eq!(names(&home.path), ["config.toml"]);
}

#[test]
fn a_demo_that_is_cut_short_leaves_nothing_and_clears_up_after_one_that_was_killed() {
    let (home, temporary) = homes();
    let booting = || {
        let mut terminal = Terminal::open(&home.command(&["demo"]), SMALL, true);
        terminal.wait_for(&["coder", "creating"]);
        terminal
    };
    let killed = booting();
    eventually("a VMM", || home.processes().len() > 1);
    drop(killed);
    assert_eq!(names(&temporary).len(), 1);

    let mut terminal = booting();
    terminal.signal(Signal::TERM);
    terminal.wait_for_exit();
    assert_eq!((names(&temporary), home.processes()), (vec![], vec![]));
}

/// A terminal whose screen is filmed.
struct Studio {
    terminal: Terminal,
    film: Film,
}

impl Studio {
    fn until(&mut self, text: &str) {
        let film = &mut self.film;
        self.terminal.wait_until(text, |it| {
            while it.read() {}
            film.watch(it.screen());
            it.screen().contents().contains(text)
        });
    }

    fn linger(&mut self, seconds: f64) {
        let (end, film) = (Instant::now() + Duration::from_secs_f64(seconds), &mut self.film);
        self.terminal.wait_until("the end of a pause", |it| {
            while it.read() {}
            film.watch(it.screen());
            Instant::now() > end
        });
    }

    fn press(&mut self, keys: &str, until: &str, linger: f64) {
        self.terminal.press(keys);
        self.until(until);
        self.linger(linger);
    }

    fn still(&self, file: PathBuf) {
        std::fs::write(file, picture::svg(self.terminal.screen())).unwrap();
    }
}

/// Also writes each view in each theme under `target/tmp/console`, to look over.
#[test]
#[ignore = "make assets"]
fn record_the_assets() {
    let ((home, _), assets) = (homes(), Path::new(env!("CARGO_MANIFEST_DIR")).join("assets"));
    let (terminal, start) = (Terminal::open(&home.command(&["demo"]), (112, 32), true), Instant::now());
    let mut studio = Studio { terminal, film: Film::default() };
    studio.until("At best");
    studio.linger(0.5);
    studio.still(assets.join("latency.svg"));
    studio.until("scraper is given");
    studio.linger(1.5);
    studio.still(assets.join("console.svg"));
    studio.film.keep_as_poster();
    studio.until("Both wait for your key");
    println!("the demo reached its last step in {:.0?}", start.elapsed());
    studio.linger(2.0);
    studio.press("gj", "./migrate up", 2.5);
    studio.still(assets.join("approvals.svg"));
    studio.press("a", "Approve this command?", 1.5);
    studio.press("Gy", "✓ succeeded", 1.0);
    studio.press("a", "Approve this request?", 2.5);
    studio.press("Gybilling-bot", "Approve the critical", 1.0);
    studio.press("\r", "runs in", 2.0);
    studio.press("c", "Cancel the request", 1.0);
    studio.press("y", "That is Torpor", 3.0);
    std::fs::write(assets.join("demo.svg"), studio.film.svg()).unwrap();

    studio.terminal.resize((160, 44));
    studio.press(":goto coder\r\r", "Processes of coder", 0.0);
    studio.press("r", "sh -c", 8.0);
    studio.still(assets.join("vm.svg"));

    let gallery = Path::new(env!("CARGO_TARGET_TMPDIR")).join("console");
    std::fs::create_dir_all(&gallery).unwrap();
    for theme in THEMES {
        studio.press(&format!(":theme {theme}\r"), &format!("theme: {theme}"), 0.0);
        let views = [
            ("3", "Snapshots"),
            ("7", "Events"),
            ("8", "Retention"),
            ("4", "Restores"),
            ("5", "Namespaces"),
            ("v", "Logs"),
            ("L", "Audit"),
        ];
        let others = [("2", "Approvals"), (":goto coder\r", "Fleet"), ("\r", "coder"), ("?", "Help")];
        for (keys, title) in views.into_iter().chain(others) {
            studio.press(keys, &format!("╭ {title} "), 0.5);
            studio.still(gallery.join(format!("{theme}-{title}.svg")));
        }
    }
    studio.terminal.press("q");
    studio.terminal.wait_for_exit();
}
