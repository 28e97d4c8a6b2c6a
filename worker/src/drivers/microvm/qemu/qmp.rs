//! QEMU's control protocol: one JSON object a line.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::{SinkExt, StreamExt};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{Framed, LinesCodec};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const LINE_LIMIT: usize = 1 << 20;

pub struct Qmp(Mutex<Framed<UnixStream, LinesCodec>>);

impl Qmp {
    pub async fn connect(stream: UnixStream) -> Result<Self> {
        let qmp = Self(Mutex::new(Framed::new(stream, LinesCodec::new_with_max_length(LINE_LIMIT))));
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub async fn call(&self, command: &str, arguments: Value) -> Result<Value> {
        let answer = timeout(CALL_TIMEOUT, self.exchange(command, arguments)).await;
        answer.with_context(|| format!("QEMU did not answer {command}"))?
    }

    async fn exchange(&self, command: &str, arguments: Value) -> Result<Value> {
        // The id tells this answer from events, and from the answer to a call that was abandoned.
        let id = rand::random::<u32>();
        let mut lines = self.0.lock().await;
        lines.send(json!({ "execute": command, "arguments": arguments, "id": id }).to_string()).await?;
        loop {
            let mut message: Value = serde_json::from_str(&lines.next().await.context("QEMU has ended")??)?;
            match message.get("error") {
                _ if message["id"] != id => {}
                Some(error) => bail!("QEMU refused {command}: {}", error["desc"]),
                None => return Ok(message["return"].take()),
            }
        }
    }

    /// Passes a file to QEMU under `name`. QEMU keeps a descriptor that arrives with any byte for the next
    /// `getfd`.
    async fn send_descriptor(&self, file: &File, name: &str) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let descriptors = [file.as_fd()];
        let lines = self.0.lock().await;
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(lines.get_ref(), &[IoSlice::new(b" ")], &mut control, SendFlags::NOSIGNAL)?;
        drop(lines);
        self.call("getfd", json!({ "fdname": name })).await.map(drop)
    }

    /// Loads the state of the devices. The caller sets the time limit, because QEMU answers nothing while it
    /// loads from a file.
    pub async fn load_devices(&self, state: &File) -> Result<()> {
        self.send_descriptor(state, "state").await?;
        self.exchange("migrate-incoming", json!({ "uri": "fd:state" })).await?;
        loop {
            let progress = self.exchange("query-migrate", json!({})).await?;
            match progress["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed" | "cancelled") => {
                    bail!("QEMU did not load the devices: {}", progress["error-desc"])
                }
                _ => sleep(Duration::from_millis(2)).await,
            }
        }
    }
}
