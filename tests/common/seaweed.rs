//! A real S3 server on loopback, with the bucket `fleet`. Its key is `torpor`, and its secret `right`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use super::{eventually, free_ports, tool};

pub struct Seaweed {
    pub process: Child,
    pub port: u16,
    _directory: tempfile::TempDir,
}

impl Seaweed {
    pub fn start() -> Option<Self> {
        let (mut weed, directory) =
            (tool("weed")?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let identities = r#"{"identities": [{"name": "torpor", "actions": ["Admin", "Read", "Write", "List"],
            "credentials": [{"accessKey": "torpor", "secretKey": "right"}]}]}"#;
        std::fs::write(directory.path().join("s3.json"), identities).unwrap();
        let ports: [u16; 8] = free_ports();
        weed.args(
            "server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0"
                .split(' '),
        );
        weed.args("-dir=. -s3.config=s3.json -volume.max=50 -master.volumeSizeLimitMB=64".split(' '));
        for (part, ports) in ["s3", "filer", "master", "volume"].iter().zip(ports.chunks(2)) {
            weed.args([format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
        }
        let process =
            weed.current_dir(directory.path()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let server = Self { process, port: ports[0], _directory: directory };
        // A directory under /buckets is a bucket.
        eventually("the bucket is made", || answer(ports[2], "POST /buckets/fleet/").contains(" 201 "));
        eventually("it takes data", || {
            answer(ports[4], "GET /dir/assign?collection=fleet").contains("\"fid\"")
        });
        eventually("it speaks S3", || answer(ports[0], "GET /fleet").contains(" 403 "));
        Some(server)
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn answer(port: u16, request: &str) -> String {
    let mut answer = String::new();
    if let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)) {
        let _ = write!(stream, "{request} HTTP/1.0\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n");
        let _ = stream.read_to_string(&mut answer);
    }
    answer
}
