//! Firecracker's HTTP API. Most request bodies are the SDK's models; these few it lacks or misspells.

use std::path::Path;

use reqwest::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::host::socket::{self, ShortPath};
use crate::model::{Error, Result};

#[derive(Serialize)]
pub struct Drive<'a> {
    pub drive_id: &'a str,
    pub path_on_host: &'a str,
    pub is_root_device: bool,
    pub is_read_only: bool,
    /// Anything but `Writeback` makes the guest's `fsync` mean nothing.
    pub cache_type: &'static str,
}

#[derive(Serialize)]
pub struct SnapshotLoad {
    pub snapshot_path: &'static str,
    pub mem_backend: MemoryBackend,
    /// Not saved in a snapshot, so it is asked for at each load.
    pub track_dirty_pages: bool,
    pub resume_vm: bool,
}

#[derive(Serialize)]
pub struct MemoryBackend {
    pub backend_type: &'static str,
    pub backend_path: &'static str,
}

pub struct Api {
    http: reqwest::Client,
    _socket: ShortPath,
}

impl Api {
    pub fn new(socket: &Path) -> Result<Self> {
        let socket = ShortPath::new(socket)?;
        Ok(Self { http: socket.http_client().build().map_err(unreachable)?, _socket: socket })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send(self.http.get(url(path)), path).await?.json().await.map_err(unreachable)
    }

    pub async fn put(&self, path: &str, body: &impl Serialize) -> Result<()> {
        self.send(self.http.request(Method::PUT, url(path)).json(body), path).await.map(drop)
    }

    pub async fn patch(&self, path: &str, body: &impl Serialize) -> Result<()> {
        self.send(self.http.request(Method::PATCH, url(path)).json(body), path).await.map(drop)
    }

    async fn send(&self, request: reqwest::RequestBuilder, path: &str) -> Result<reqwest::Response> {
        #[derive(Deserialize)]
        struct Fault {
            fault_message: String,
        }
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let why =
            response.json::<Fault>().await.map_or_else(|_| status.to_string(), |fault| fault.fault_message);
        Err(Error::failed(format!("Firecracker refused {path}: {why}")))
    }
}

fn url(path: &str) -> String {
    format!("http://firecracker{path}")
}

fn unreachable(error: reqwest::Error) -> Error {
    Error::unavailable(format!("cannot reach Firecracker: {}", socket::root_cause(&error)))
}
