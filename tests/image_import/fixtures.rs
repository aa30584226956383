//! Makes archives, images and a registry to import from, and reads the result with another library.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use backhand::{FilesystemReader, InnerNode, Squashfs};
use serde_json::{Value, json};
use tar::EntryType;
use tempfile::TempDir;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|it| format!("{it:02x}")).collect()
}

/// Writes paths as they are given, even those that the tar crate would refuse.
#[derive(Default)]
pub struct Tar(Vec<u8>);

impl Tar {
    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        data: &[u8],
        edit: impl Fn(&mut tar::Header),
    ) -> Self {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
        header.set_size(data.len() as u64);
        edit(&mut header);
        header.set_cksum();
        self.0.extend_from_slice(header.as_bytes());
        self.0.extend_from_slice(data);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, data.as_ref(), |_| {})
    }

    pub fn directory(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, b"", |_| {})
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, b"", |it| it.set_link_name_literal(target).unwrap())
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, b"", |it| it.set_link_name_literal(target).unwrap())
    }

    pub fn finish(self) -> Vec<u8> {
        [self.0, vec![0; 1024]].concat()
    }
}

pub fn configuration(architecture: &str, layers: &[Vec<u8>]) -> Vec<u8> {
    let digests: Vec<String> = layers.iter().map(|it| format!("sha256:{}", sha256(it))).collect();
    let process = json!({"Env": ["PATH=/bin", "A=b c"], "WorkingDir": "/srv/app", "User": "app:app"});
    let rootfs = json!({"type": "layers", "diff_ids": digests});
    json!({"os": "linux", "architecture": architecture, "config": process, "rootfs": rootfs})
        .to_string()
        .into()
}

/// The parts of OCI images, by their SHA-256.
#[derive(Default)]
pub struct Blobs(pub BTreeMap<String, Vec<u8>>);

impl Blobs {
    fn add(&mut self, media_type: &str, bytes: Vec<u8>) -> Value {
        let hex = sha256(&bytes);
        let descriptor =
            json!({"mediaType": media_type, "digest": format!("sha256:{hex}"), "size": bytes.len()});
        self.0.insert(hex, bytes);
        descriptor
    }

    pub fn image(&mut self, architecture: &str, layers: &[Vec<u8>]) -> Value {
        let config =
            self.add("application/vnd.oci.image.config.v1+json", configuration(architecture, layers));
        let layers =
            layers.iter().map(|it| self.add("application/vnd.oci.image.layer.v1.tar+gzip", gzip(it)));
        let layers: Vec<Value> = layers.collect();
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        self.add(MANIFEST, manifest.to_string().into())
    }

    /// An index in which only the amd64 image has `layers`.
    pub fn index(&mut self, architectures: &[&str], layers: &[Vec<u8>]) -> Value {
        let manifests = architectures.iter().map(|architecture| {
            let mut image = self.image(architecture, if *architecture == "amd64" { layers } else { &[] });
            image["platform"] = json!({"os": "linux", "architecture": architecture});
            image
        });
        let index =
            json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests.collect::<Vec<_>>()});
        self.add(INDEX, index.to_string().into())
    }

    pub fn write_layout(&self, directory: &Path, tags: &[(&str, &Value)]) {
        let manifests = tags.iter().map(|(tag, descriptor)| {
            let mut descriptor = Value::clone(descriptor);
            descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
            descriptor
        });
        let index = json!({"schemaVersion": 2, "manifests": manifests.collect::<Vec<_>>()});
        write(&directory.join("index.json"), index.to_string());
        write(&directory.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#);
        self.0.iter().for_each(|(hex, bytes)| write(&directory.join("blobs/sha256").join(hex), bytes));
    }
}

/// A home, a cache and a Docker configuration of its own.
pub struct Sandbox(TempDir);

/// Some verbs start an orchestrator, which would outlive its home.
impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.path("home/torpor.sock").exists() {
            let _ = self.torpor().arg("stop").output();
        }
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::with_prefix("torpor image ").unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.torpor();
        command.arg("image").args(arguments);
        command
    }

    fn torpor(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_torpor"));
        command.current_dir(self.0.path()).env_clear();
        command.env("HOME", self.0.path()).env("PATH", self.path("helpers"));
        command.env("TORPOR_HOME", self.path("home")).env("TORPOR_CACHE", self.path("cache"));
        command
    }

    pub fn json(&self, arguments: &[&str]) -> Value {
        let output = self.command(arguments).arg("--json").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    pub fn import(&self, source: &str, flags: &[&str]) -> Imported {
        let info = self.json(&[&["import", "it", source, "--replace"], flags].concat());
        let path = self.path(&format!("home/images/it@{}.squashfs", info["digest"].as_str().unwrap()));
        Imported::read(&path, info)
    }

    pub fn stored(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("home/images")).into_iter().flatten();
        let mut paths: Vec<PathBuf> = entries.map(|it| it.unwrap().path()).collect();
        paths.sort();
        paths
    }

    /// The command fails for `cause`, and changes nothing in the home.
    #[track_caller]
    pub fn refuses(&self, arguments: &[&str], cause: &str) {
        let before = self.stored();
        let Output { status, stderr, .. } = self.command(arguments).output().unwrap();
        let said = String::from_utf8_lossy(&stderr);
        assert!(status.code() == Some(1) && said.contains(cause), "wanted {cause:?}, got {status}: {said}");
        assert_eq!(self.stored(), before);
    }
}

pub struct Imported {
    pub info: Value,
    /// Each path, as `MODE UID:GID WHAT`.
    pub entries: BTreeMap<String, String>,
    pub contents: BTreeMap<String, Vec<u8>>,
    /// How many names share an inode with an earlier one.
    pub hard_links: usize,
}

impl Imported {
    fn read(path: &Path, info: Value) -> Self {
        let open = || BufReader::new(File::open(path).unwrap());
        let filesystem = FilesystemReader::from_reader(open()).unwrap();
        let (mut entries, mut contents) = (BTreeMap::new(), BTreeMap::new());
        for node in filesystem.files() {
            let path = node.fullpath.display().to_string();
            let what = match &node.inner {
                InnerNode::File(file) => {
                    filesystem
                        .file(file)
                        .reader()
                        .read_to_end(contents.entry(path.clone()).or_default())
                        .unwrap();
                    String::from_utf8_lossy(&contents[&path]).chars().take(40).collect()
                }
                InnerNode::Symlink(it) => format!("-> {}", it.link.display()),
                InnerNode::Dir(_) => "directory".into(),
                InnerNode::CharacterDevice(it) => format!("character {:#x}", it.device_number),
                InnerNode::BlockDevice(it) => format!("block {:#x}", it.device_number),
                InnerNode::NamedPipe | InnerNode::Socket => "pipe".into(),
            };
            let header = node.header;
            entries.insert(path, format!("{:o} {}:{} {what}", header.permissions, header.uid, header.gid));
        }
        let inodes = Squashfs::from_reader(open()).unwrap().superblock.inode_count as usize;
        Self { info, hard_links: entries.len() - inodes, entries, contents }
    }

    /// A line for each path that the source gave.
    pub fn listing(&self) -> Vec<String> {
        let given = self.entries.iter().filter(|(path, _)| *path != "/" && !path.starts_with("/.torpor"));
        given.map(|(path, entry)| format!("{path} {entry}")).collect()
    }
}

/// A real registry server on loopback, which serves one repository, `team/app`.
pub struct Registry {
    server: Child,
    directory: TempDir,
    pub host: String,
}

impl Registry {
    /// With `is_private`, it lets in only the user `ci` with the password `secret`.
    pub fn start(is_private: bool) -> Option<Self> {
        let directory = TempDir::new().unwrap();
        let root = directory.path().display();
        let mut config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: '{root}'}}}}\nhttp: {{addr: '127.0.0.1:0'}}\n"
        );
        if is_private {
            write(
                &directory.path().join("users"),
                "ci:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n",
            );
            config += &format!("auth: {{htpasswd: {{realm: test, path: '{root}/users'}}}}\n");
        }
        write(&directory.path().join("config.yml"), config);
        let log = directory.path().join("log");
        let mut command = crate::common::tool("docker-registry")?;
        command.args(["serve", "config.yml"]).current_dir(&directory).env("OTEL_TRACES_EXPORTER", "none");
        let server = command.stdout(Stdio::null()).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut registry = Self { server, directory, host: String::new() };
        loop {
            let said = fs::read_to_string(&log).unwrap();
            if let Some((host, _)) =
                said.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"'))
            {
                registry.host = host.into();
                return Some(registry);
            }
            assert!(registry.server.try_wait().unwrap().is_none(), "the registry ended: {said}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Writes to the server's storage, since a push would refuse a blob that a test has spoilt.
    pub fn publish(&self, blobs: &Blobs, tag: &str, descriptor: &Value) -> String {
        let root = self.directory.path().join("docker/registry/v2");
        let repository = root.join("repositories/team/app");
        for (hex, bytes) in &blobs.0 {
            write(&root.join(format!("blobs/sha256/{}/{hex}/data", &hex[..2])), bytes);
            for links in ["_layers", "_manifests/revisions"] {
                write(&repository.join(format!("{links}/sha256/{hex}/link")), format!("sha256:{hex}"));
            }
        }
        let link = repository.join(format!("_manifests/tags/{tag}/current/link"));
        write(&link, descriptor["digest"].as_str().unwrap());
        format!("{}/team/app:{tag}", self.host)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
