//! `torpor image`, through the real binary. No guest boots: each image is read back on the host.

mod common;
#[path = "image_import/fixtures.rs"]
mod fixtures;

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Stdio;

use fixtures::{Blobs, Registry, Sandbox, Tar, configuration, gzip, sha256, write};
use serde_json::{Value, json};
use tar::EntryType;

fn layers() -> Vec<Vec<u8>> {
    let base = Tar::default()
        .directory("./usr/lib/")
        .symlink("lib", "usr/lib")
        .symlink("usr/config", "/etc")
        .file("etc/gone", "old")
        .file("etc/kept", "old")
        .file("opt/old/file", "old")
        .file("opt/shared/old", "old")
        .file("was-a-directory/file", "old")
        .file("was-a-file", "old")
        .entry(EntryType::Regular, "usr/su", b"su", |it| it.set_mode(0o104755))
        .hard_link("usr/su2", "./usr/su")
        .hard_link("usr/su3", "usr/su")
        .entry(EntryType::Fifo, "dev/pipe", b"", |_| {})
        .entry(EntryType::Char, "dev/null", b"", |it| {
            it.set_device_major(1).unwrap();
            it.set_device_minor(3).unwrap();
        });
    let top = Tar::default()
        .file("lib/through-a-link", "new")
        .file("usr/config/absolute", "new")
        .file("etc/.wh.gone", "")
        .file("etc/same-layer", "new")
        .file("etc/.wh.same-layer", "")
        .file("opt/shared/new", "new")
        .file("opt/.wh..wh..opq", "")
        .file("was-a-directory", "new")
        .directory("was-a-file")
        .file("usr/su3", "new")
        .entry(EntryType::Directory, "etc", b"", |it| {
            it.set_mode(0o2750);
            it.set_uid(100_000);
            it.set_gid(42);
        });
    vec![base.finish(), top.finish()]
}

#[track_caller]
fn assert_is_the_layered_image(image: &fixtures::Imported) {
    let expected = [
        "/dev 755 0:0 directory",
        "/dev/null 644 0:0 character 0x103",
        "/dev/pipe 644 0:0 pipe",
        "/etc 2750 100000:42 directory",
        "/etc/absolute 644 0:0 new",
        "/etc/kept 644 0:0 old",
        "/etc/same-layer 644 0:0 new",
        "/lib 644 0:0 -> usr/lib",
        "/opt 755 0:0 directory",
        "/opt/shared 755 0:0 directory",
        "/opt/shared/new 644 0:0 new",
        "/srv 755 0:0 directory",
        "/srv/app 755 0:0 directory",
        "/usr 755 0:0 directory",
        "/usr/config 644 0:0 -> /etc",
        "/usr/lib 755 0:0 directory",
        "/usr/lib/through-a-link 644 0:0 new",
        "/usr/su 4755 0:0 su",
        "/usr/su2 4755 0:0 su",
        "/usr/su3 644 0:0 new",
        "/was-a-directory 644 0:0 new",
        "/was-a-file 755 0:0 directory",
    ];
    assert_eq!(image.listing(), expected);
    assert_eq!(image.hard_links, 1);
    let config: Value = serde_json::from_slice(&image.contents["/.torpor/image.json"]).unwrap();
    assert_eq!(config, json!({"env": ["PATH=/bin", "A=b c"], "workdir": "/srv/app", "user": "app:app"}));
}

/// The old form, in which a layer that repeats is a link to its first copy.
fn docker_save(config: &[u8], layers: &[Vec<u8>]) -> Vec<u8> {
    let name = format!("{}.json", sha256(config));
    let manifest = json!([{"Config": name, "RepoTags": ["app:1"], "Layers": ["a/layer.tar", "b/layer.tar"]}]);
    let archive = Tar::default().file("a/layer.tar", &layers[0]).file("c/layer.tar", &layers[1]);
    let archive = archive.symlink("b/layer.tar", "../c/layer.tar").file(&name, config);
    archive.file("manifest.json", manifest.to_string()).finish()
}

#[test]
fn every_form_of_an_image_comes_out_as_a_container_runtime_would_have_it() {
    let (sandbox, mut blobs) = (Sandbox::new(), Blobs::default());
    let index = blobs.index(&["arm64", "amd64"], &layers());
    blobs.write_layout(&sandbox.path("layout"), &[("1", &index)]);
    let mut packed = tar::Builder::new(File::create(sandbox.path("layout.tar")).unwrap());
    packed.append_dir_all(".", sandbox.path("layout")).unwrap();
    packed.finish().unwrap();
    write(&sandbox.path("saved.tgz"), gzip(&docker_save(&configuration("amd64", &layers()), &layers())));

    let images = ["layout", "layout.tar", "saved.tgz"].map(|source| sandbox.import(source, &[]));
    images.iter().for_each(assert_is_the_layered_image);
    assert!(images.iter().all(|it| it.info["digest"] == images[0].info["digest"]));
}

#[test]
fn a_root_filesystem_reads_the_same_in_every_compression_and_from_a_pipe() {
    let sandbox = Sandbox::new();
    let archive = Tar::default().file("/etc/a", "a").file("manifest.json", "{}").finish();
    write(&sandbox.path("plain"), &archive);
    write(&sandbox.path("gzip"), [gzip(&archive[..700]), gzip(&archive[700..])].concat());
    write(&sandbox.path("zstd"), zstd::encode_all(&archive[..], 1).unwrap());
    write(
        &sandbox.path("xz"),
        std::process::Command::new("xz").arg("-c").arg(sandbox.path("plain")).output().unwrap().stdout,
    );
    for source in ["./plain", "./gzip", "./zstd", "./xz"] {
        let listing = sandbox.import(source, &[]).listing();
        assert_eq!(listing, ["/etc 755 0:0 directory", "/etc/a 644 0:0 a", "/manifest.json 644 0:0 {}"]);
    }
    let piped =
        sandbox.command(&["import", "piped", "-"]).stdin(File::open(sandbox.path("xz")).unwrap()).output();
    assert!(piped.unwrap().status.success());
    let listed = sandbox.json(&["ls"]);
    assert_eq!(listed[1]["digest"], listed[2]["digest"]);
}

#[test]
fn large_files_and_large_directories_read_back_whole() {
    let sandbox = Sandbox::new();
    let mut noise = vec![0; 200_000];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    let holey = [&[0; 200_000], &noise[..70_000], &[0; 140_000]].concat();
    let files = [vec![], vec![1; 65_535], vec![2; 65_536], vec![3; 65_537], noise, holey];
    let files: Vec<Vec<u8>> =
        files.into_iter().chain((0..3000).map(|it| format!("{it:99}").into())).collect();
    let archive =
        files.iter().enumerate().fold(Tar::default(), |tar, (at, it)| tar.file(&format!("d/{at}"), it));
    write(&sandbox.path("a.tar"), archive.finish());
    let image = sandbox.import("a.tar", &[]);
    for (at, contents) in files.iter().enumerate() {
        assert!(image.contents[&format!("/d/{at}")] == *contents, "file {at} differs");
    }
}

#[test]
fn a_directory_keeps_its_links_and_its_own_configuration() {
    let sandbox = Sandbox::new();
    write(&sandbox.path("private/key"), "not for the image");
    write(&sandbox.path("root/.torpor/image.json"), "\u{feff}{\"env\": [\"A=1\"]}\r\n");
    write(&sandbox.path("root/tool"), "tool");
    fs::set_permissions(sandbox.path("root/tool"), Permissions::from_mode(0o4711)).unwrap();
    fs::hard_link(sandbox.path("root/tool"), sandbox.path("root/twin")).unwrap();
    symlink("../private", sandbox.path("root/out")).unwrap();
    let image = sandbox.import("./root", &[]);
    let owner = sandbox.path("root").metadata().map(|it| format!("{}:{}", it.uid(), it.gid())).unwrap();
    let expected = ["/out 777 # -> ../private", "/tool 4711 # tool", "/twin 4711 # tool"];
    assert_eq!(image.listing(), expected.map(|it| it.replace('#', &owner)));
    assert_eq!((image.hard_links, &image.info["env"]), (1, &json!(["A=1"])));
}

#[test]
fn a_link_out_of_the_archive_leads_only_into_the_image() {
    let sandbox = Sandbox::new();
    write(&sandbox.path("a.tar"), Tar::default().symlink("up", "../..").file("up/planted", "x").finish());
    assert_eq!(sandbox.import("a.tar", &[]).listing(), ["/planted 644 0:0 x", "/up 644 0:0 -> ../.."]);
    assert!(!sandbox.path("planted").exists());
}

#[test]
fn a_bad_archive_is_refused_with_its_cause_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let tar = Tar::default;
    let whole = tar().file("a", [1; 2000]).finish();
    let arm_program = [&b"\x7fELF\x02\x01"[..], &[0; 12], &[183, 0]].concat();
    let spoilt = [layers().remove(0), whole.clone()];
    let cases = [
        (tar().file("a/../../x", "").finish(), "\"a/../../x\" escapes the root filesystem"),
        (tar().hard_link("x", "../a.tar").finish(), "escapes the root filesystem"),
        (tar().file("../.wh.x", "").finish(), "escapes the root filesystem"),
        (tar().file("a/.wh...", "").finish(), "is a whiteout of nothing"),
        (tar().hard_link("x", "nothing").finish(), "which is not a file in the image"),
        (tar().symlink("a", "a").file("a/b", "").finish(), "a loop of symbolic links"),
        (tar().file("a", "").file("a/\x1b[2J", "").finish(), "\"a/\\x1b[2J\" is inside something"),
        (tar().entry(EntryType::Regular, "a", b"", |it| it.set_size(1 << 40)).finish(), "the limit of 64"),
        (tar().symlink("bin", "usr/bin").file("usr/bin/sh", arm_program).finish(), "/bin/sh is for arm64"),
        (tar().finish(), "it holds no files"),
        (whole[..1500].into(), "cut short"),
        (gzip(&whole).split_last().unwrap().1.into(), "cut short"),
        ("words ".repeat(200).into(), "not a tar archive"),
        (docker_save(&configuration("arm64", &layers()), &layers()), "it is for linux/arm64"),
        (docker_save(&configuration("amd64", &layers()), &spoilt), "layer 2 of 2: its digest should be"),
    ];
    for (archive, cause) in cases {
        write(&sandbox.path("a.tar"), archive);
        sandbox.refuses(&["import", "it", "a.tar"], cause);
    }
    write(&sandbox.path("bomb.tgz"), gzip(&tar().file("zeros", vec![0; 2 << 20]).finish()));
    sandbox.refuses(&["import", "it", "bomb.tgz", "--max-size", "1 MiB"], "more than the limit of 1");
    sandbox.refuses(&["import", "it", "./absent.tar"], "No such file");
}

#[test]
fn a_layout_in_which_any_part_was_changed_is_refused() {
    let (sandbox, mut blobs) = (Sandbox::new(), Blobs::default());
    let index = blobs.index(&["amd64"], &layers());
    for (hex, bytes) in &blobs.0 {
        blobs.write_layout(&sandbox.path("layout"), &[("1", &index)]);
        let mut changed = bytes.clone();
        changed[bytes.len() / 2] ^= 1;
        write(&sandbox.path(&format!("layout/blobs/sha256/{hex}")), changed);
        sandbox.refuses(&["import", "it", "./layout"], &format!("its digest should be sha256:{hex}"));
    }
    blobs.write_layout(&sandbox.path("layout"), &[("1", &json!({"digest": "sha256:../../x", "size": 1}))]);
    sandbox.refuses(&["import", "it", "./layout"], "is not a SHA-256 or SHA-512 digest");
}

#[test]
fn a_layout_of_several_images_needs_a_tag() {
    let (sandbox, mut blobs) = (Sandbox::new(), Blobs::default());
    let (ours, foreign) = (blobs.image("amd64", &layers()), blobs.index(&["arm64", "s390x"], &[]));
    blobs.write_layout(&sandbox.path("layout"), &[("foreign", &foreign), ("ours", &ours)]);
    sandbox.refuses(&["import", "it", "./layout"], "several images: foreign, ours");
    sandbox.refuses(&["import", "it", "./layout", "--tag", "x"], "it has no tag \"x\"");
    sandbox.refuses(&["import", "it", "./layout", "--tag", "foreign"], "it is for linux/arm64, linux/s390x");
    assert_is_the_layered_image(&sandbox.import("./layout", &["--tag", "ours"]));
}

#[test]
fn a_name_is_taken_over_only_on_request() {
    let sandbox = Sandbox::new();
    write(&sandbox.path("1.tar"), Tar::default().file("a", "1").finish());
    write(&sandbox.path("2.tar"), Tar::default().file("a", "2").finish());
    write(&sandbox.path("bad.tar"), "bad");
    let first = sandbox.json(&["import", "python", "1.tar"]);
    sandbox.refuses(&["import", "python", "2.tar"], "--replace");
    sandbox.refuses(&["import", "python", "bad.tar", "--replace"], "no image was changed");
    sandbox.refuses(&["import", "default", "2.tar", "--replace"], "built-in");
    sandbox.refuses(&["rm", "default"], "it is built in");
    sandbox.refuses(&["rm", "pyton"], "try: python");
    assert_eq!(sandbox.json(&["ls"])[1], first);
    let second = sandbox.json(&["import", "python", "2.tar", "--replace"]);
    assert_ne!(first["digest"], second["digest"]);
    assert_eq!((sandbox.json(&["ls"])[1].clone(), sandbox.stored().len()), (second, 2));
}

#[test]
fn an_import_that_is_killed_leaves_nothing() {
    let sandbox = Sandbox::new();
    let archive = Tar::default().file("a", vec![1; 4 << 20]).finish();
    let mut import = sandbox.command(&["import", "it", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    // More than a pipe holds, so the import is well under way when this returns.
    let fed = import.stdin.as_mut().unwrap().write_all(&archive[..3 << 20]);
    import.kill().unwrap();
    import.wait().unwrap();
    fed.unwrap();
    assert!(sandbox.stored().is_empty());
}

#[test]
fn a_registry_image_comes_by_tag_or_digest_and_is_checked() {
    let Some(registry) = Registry::start(false) else { return };
    let (sandbox, mut blobs) = (Sandbox::new(), Blobs::default());
    let index = blobs.index(&["arm64", "amd64"], &layers());
    let reference = registry.publish(&blobs, "1", &index);
    assert_is_the_layered_image(&sandbox.import(&reference, &[]));
    let pinned = format!("docker://{}/team/app@{}", registry.host, index["digest"].as_str().unwrap());
    assert_is_the_layered_image(&sandbox.import(&pinned, &[]));

    sandbox.refuses(&["import", "b", &format!("{reference}0")], "has no such image or tag");
    let foreign = blobs.image("arm64", &layers());
    sandbox.refuses(&["import", "b", &registry.publish(&blobs, "arm", &foreign)], "it is for linux/arm64");
    blobs.0.get_mut(&sha256(&gzip(&layers()[1]))).unwrap()[60] ^= 1;
    sandbox.refuses(&["import", "b", &registry.publish(&blobs, "1", &index)], "its digest should be");
}

#[test]
fn a_private_registry_takes_dockers_credentials_from_its_file_or_its_helper() {
    let Some(registry) = Registry::start(true) else { return };
    let (sandbox, mut blobs, host) = (Sandbox::new(), Blobs::default(), &registry.host);
    let image = blobs.image("amd64", &layers());
    let reference = registry.publish(&blobs, "1", &image);
    let configure = |config: Value| write(&sandbox.path(".docker/config.json"), config.to_string());

    sandbox.refuses(&["import", "it", &reference], &format!("try: docker login {host}"));
    configure(json!({"auths": {host: {"username": "ci", "password": "wrong"}}}));
    sandbox.refuses(&["import", "it", &reference], "refused the credentials");
    configure(json!({"auths": {host: {"auth": "Y2k6c2VjcmV0"}}}));
    assert_is_the_layered_image(&sandbox.import(&reference, &[]));

    let helper = sandbox.path("helpers/docker-credential-test");
    write(&helper, "#!/bin/sh\nread -r server\necho '{\"Username\": \"ci\", \"Secret\": \"secret\"}'\n");
    fs::set_permissions(&helper, Permissions::from_mode(0o755)).unwrap();
    configure(json!({"auths": {host: {}}, "credsStore": "test"}));
    assert_is_the_layered_image(&sandbox.import(&reference, &[]));
}
