//! `--user`.

use crate::common::*;

#[test]
fn exec_shell_and_cp_act_as_the_named_user_or_do_nothing() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    let accounts = "echo ada:x:1200:1300::/home/ada:/bin/sh >> /etc/passwd; echo crew:x:77:ada >> /etc/group";
    home.sh("a", &format!("{accounts}; echo hush > secret; chmod 600 secret"));
    let report = "echo $(id -u) $(id -G) $HOME > /dev/stdout";
    // The first command after a wake runs in a process that was made before the sleep.
    home.ok(&["hibernate", "a"]);
    for (user, expected) in [
        ("ada", "1200 1300 77 /home/ada"),
        ("1200", "1200 1300 77 /home/ada"),
        ("ada:crew", "1200 77 /home/ada"),
        ("5:6", "5 6 /"),
    ] {
        assert_eq!(home.ok(&["exec", "a", "--user", user, "--", "sh", "-c", report]), expected);
    }
    let mut shell = home.spawn(&["shell", "a", "--user", "ada"]);
    std::io::Write::write_all(shell.stdin.as_mut().unwrap(), b"test -O $(tty) && exit $(($(id -u) / 100))\n")
        .unwrap();
    let _open_stdin = shell.stdin.take();
    assert_eq!(shell.wait().unwrap().code(), Some(12));

    let file = home.scratch("file");
    let file = file.to_str().unwrap();
    std::fs::write(file, "text").unwrap();
    home.ok(&["cp", "--user", "ada", file, "a:/tmp"]);
    assert_eq!(home.sh("a", "stat -c %u:%g /tmp/file"), "1200:1300");
    assert!(home.fails(&["cp", "--user", "ada", file, "a:/etc"]).contains("Permission denied"));
    assert!(home.fails(&["cp", "--user", "ada", "a:secret", file]).contains("Permission denied"));

    for (user, cause) in [
        ("ghost", "there is no user ghost in the guest's /etc/passwd"),
        ("ada:ghosts", "there is no group ghosts in the guest's /etc/group"),
        ("4294967295", "cannot become user"),
        ("", "is not a user"),
        ("a:b:c", "is not a user"),
    ] {
        let refused = home.fails(&["exec", "a", "--detach", "--user", user, "--", "touch", "/tmp/ran"]);
        assert!(refused.contains(cause), "{refused}");
    }
    assert_eq!(home.run(&["shell", "a", "--user", "ghost"]).status.code(), Some(125));
    assert!(home.fails(&["cp", "--user", "ghost", file, "a:/tmp/ran"]).contains("no user ghost"));
    assert_eq!(home.sh("a", "ls /tmp"), "file");
}
