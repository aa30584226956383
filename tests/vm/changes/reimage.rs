//! `reboot --image`.

use serde_json::json;

use super::*;

const FILL_WORKSPACE: &str = r#"
mkdir -p deep/er; head -c 300000 /dev/urandom > deep/er/data; ln deep/er/data twin; ln -s nowhere link
mkfifo pipe; : > empty; echo odd > "$(printf 'a\377 b')"; chown 7:8 empty; chmod 4750 twin; rm gone
echo middle | dd of=sparse bs=1M seek=900 2>/dev/null; truncate -s 2G sparse; touch -d '2001-02-03 04:05' deep
"#;
const DESCRIBE_WORKSPACE: &str = r#"
find . | sort | while read -r name; do stat -c '%N %F %a %u:%g %Y' "$name"; done | od -c | md5sum; ls | wc -l
stat -c '%h %s' twin sparse; md5sum twin shipped; dd if=sparse bs=1M skip=900 count=1 2>/dev/null | head -c 6
"#;

#[test]
fn a_vm_moves_to_a_newer_image_with_its_workspace_and_settings_and_can_go_back() {
    let home = Home::new();
    import_busybox(&home, "tools", &[("version", "1"), ("workspace/shipped", "old"), ("workspace/gone", "")]);
    home.ok(&[
        "create",
        "a",
        "--image",
        "tools",
        "--env",
        "MODE=kept",
        "--run",
        "echo runs on $(cat /version).",
    ]);
    home.sh("a", &format!("{FILL_WORKSPACE} echo outside > /elsewhere"));
    let keeper = home.start_keeper("a");
    let workspace = home.sh("a", DESCRIBE_WORKSPACE);
    assert_eq!(home.show("a")["replaced_images"], json!([]));

    import_busybox(
        &home,
        "tools",
        &[("version", "2"), ("workspace/shipped", "new"), ("workspace/more/x", "")],
    );
    assert_eq!(home.show("a")["replaced_images"], json!(["tools"]));
    assert_says(
        &home.ok(&["show", "a"]),
        "has been replaced; for the new one: torpor reboot a --image tools",
    );

    assert_says(&home.fails(&["reboot", "a", "--image", "absent"]), "there is no image named absent");
    assert!(home.list(&["snapshots"]).is_empty());
    home.arm("reimage.read", "fail");
    assert_says(&home.fails(&["reboot", "a", "--image", "tools"]), "still running and nothing was lost");
    assert_eq!(home.ask_keeper("a"), keeper);

    home.ok(&["reboot", "a", "--image", "tools"]);
    assert_eq!(home.sh("a", DESCRIBE_WORKSPACE), workspace);
    assert_eq!(home.sh("a", "echo $(cat /version) $MODE $(hostname); test ! -e /elsewhere"), "2 kept a");
    eventually("the main command runs", || home.ok(&["logs", "a"]).contains("runs on 2."));
    assert_eq!(home.show("a")["replaced_images"], json!([]));
    let on_first_image = text(&home.show("a")["snapshot"]);

    // A sleeping VM moves too, and an image's user gets what the former one had.
    import_busybox(&home, "other", &[("version", "3"), (".torpor/image.json", r#"{"user": "1000:1000"}"#)]);
    home.ok(&["hibernate", "a"]);
    assert_eq!(home.json(&["reboot", "a", "--image", "other"])["image"], "other");
    assert_eq!(home.sh("a", "echo more >> shipped; echo $(stat -c %u . twin empty)"), "1000 1000 7");
    assert_says(&home.fails(&["image", "rm", "tools"]), &format!("the snapshot {on_first_image} of a"));

    home.ok(&["restore", "a", "--snapshot", &on_first_image]);
    assert_eq!((home.ask_keeper("a"), home.sh("a", "cat /version")), (keeper, "1".into()));
    assert_eq!(home.show("a")["image"], "tools");
}
