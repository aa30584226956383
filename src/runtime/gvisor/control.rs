//! Calls a sandbox through its control socket. A call and its answer are each one JSON value, and files travel
//! with the call's first byte.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};

use crate::guest::wire;
use crate::host::socket;
use crate::model::{Context, Error, Result, text};

pub const CONTROL_SOCKET: &str = "control";
/// The name of a sandbox's one container.
pub const CONTAINER: &str = "guest";
/// An error may come with a dump of the object that could not be saved.
const LONGEST_ANSWER: u64 = 4 << 20;

/// The three files of a checkpoint, in gVisor's order.
pub struct CheckpointFiles<'a> {
    pub kernel: BorrowedFd<'a>,
    pub page_index: BorrowedFd<'a>,
    pub pages: BorrowedFd<'a>,
}

#[derive(Deserialize)]
struct Answer {
    success: bool,
    err: String,
}

pub struct Control(PathBuf);

impl Control {
    pub fn of(directory: &Path) -> Self {
        Self(directory.join(CONTROL_SOCKET))
    }

    /// A checkpoint holds no interfaces, so this comes before a restore too. Both are loopback interfaces,
    /// because gVisor saves no connection on another kind.
    pub async fn create_interfaces(&self) -> Result<()> {
        let address = |address: IpAddr, bits: u8| json!({ "Address": address, "PrefixLen": bits });
        let route = |network: IpAddr, mask: &[u8]| json!({ "Destination": { "IP": network, "Mask": BASE64_STANDARD.encode(mask) } });
        let loopback = json!({
            "Name": "lo",
            "Addresses": [address(Ipv4Addr::LOCALHOST.into(), 8), address(Ipv6Addr::LOCALHOST.into(), 128)],
            "Routes": [route([127, 0, 0, 0].into(), &[255, 0, 0, 0]), route(Ipv6Addr::LOCALHOST.into(), &[255; 16])],
        });
        let default = json!({
            "Name": wire::INTERFACE_NAME,
            "Addresses": [address(wire::GUEST_V4.into(), 32), address(wire::GUEST_V6.into(), 128)],
            "Routes": [route(Ipv4Addr::UNSPECIFIED.into(), &[0; 4]), route(Ipv6Addr::UNSPECIFIED.into(), &[0; 16])],
        });
        let links = json!({ "LoopbackLinks": [loopback, default] });
        self.call("Network.CreateLinksAndRoutes", links, &[]).await.context("gVisor cannot make its network")
    }

    pub async fn start(&self) -> Result<()> {
        self.call("containerManager.StartRoot", CONTAINER.into(), &[]).await.context("gVisor cannot start it")
    }

    pub async fn restore(&self, from: CheckpointFiles<'_>) -> Result<()> {
        let files = [from.kernel, from.page_index, from.pages];
        self.call("containerManager.Restore", json!({ "HavePagesFile": true }), &files)
            .await
            .context("gVisor cannot restore it")
    }

    /// The guest stands still meanwhile, and then goes on, also after a failure.
    pub async fn checkpoint(&self, to: CheckpointFiles<'_>) -> Result<()> {
        let options = json!({
            "metadata": { "compression": "none" },
            "have_pages_file": true,
            "MemoryFileSaveOpts": { "ExcludeCommittedZeroPages": true },
            "Resume": true,
        });
        let files = [to.kernel, to.page_index, to.pages];
        self.call("containerManager.Checkpoint", options, &files).await.context("gVisor cannot save it")
    }

    async fn call(&self, method: &str, argument: Value, files: &[BorrowedFd<'_>]) -> Result<()> {
        let call = json!({ "method": method, "arg": argument }).to_string().into_bytes();
        let mut stream = socket::connect_when_accepted(&self.0).await?;
        let send_with_files = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if !files.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(files)) {
                return Err(io::Error::other("the call has too many files"));
            }
            Ok(rustix::net::sendmsg(&stream, &[IoSlice::new(&call)], &mut ancillary, SendFlags::NOSIGNAL)?)
        };
        let sent = stream.async_io(Interest::WRITABLE, send_with_files).await?;
        stream.write_all(&call[sent..]).await?;

        let mut stream = stream.take(LONGEST_ANSWER);
        let mut received = Vec::new();
        while stream.read_buf(&mut received).await? > 0 {
            match serde_json::from_slice::<Answer>(&received) {
                Ok(answer) if answer.success => return Ok(()),
                Ok(answer) => return Err(Error::failed(text::escape(&text::shorten(&answer.err, 300)))),
                Err(error) if error.is_eof() => {}
                Err(_) => break,
            }
        }
        Err(Error::unavailable("the sandbox gave no answer"))
    }
}
