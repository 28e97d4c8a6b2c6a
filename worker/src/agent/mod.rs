//! The worker's side of the agent protocol. The guest is hostile: every answer has a deadline,
//! a size limit and a check.

mod builds;
mod commands;
mod filesystem;
#[cfg(test)]
mod fuzz;
mod network;
mod processes;
pub mod profile;
mod transfers;

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail};
use berm_protocol::agent::{
    self, DIFF_FILE_LIMIT, DiffFilter, FREEZE_LIMIT, Input, Prepare, Reply, Request, Resume, Usage,
    VolumeChanges,
};
use berm_protocol::files::{Edit, FILE_LIMIT, Part, Query, RefusalKind, Refused};
use berm_protocol::link::{Channel, Client, MAX_PAYLOAD_BYTES};
use berm_sandbox_os::volume::Filesystem;
use berm_types::failure::Failure;
use berm_types::runs::{Change, ChangedFile, Diff};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::net::UnixStream;
use tokio_util::io::ReaderStream;

pub use self::commands::Interruption;
pub use self::network::NotListening;
pub use self::transfers::Download;
use crate::lease::Lease;

/// The deadline for requests that a healthy guest answers at once.
const FAST_TIMEOUT: Duration = Duration::from_secs(60);
/// The deadline for requests that read or write much of a volume.
const SLOW_TIMEOUT: Duration = FREEZE_LIMIT;
/// The most bytes that the paths listed in a diff may total.
const DIFF_BYTES_LIMIT: usize = 4 << 20;

/// Bytes on their way to a guest or the store.
pub type Content = BoxStream<'static, Result<Bytes>>;

pub fn content_of(file: std::fs::File) -> Content {
    ReaderStream::with_capacity(tokio::fs::File::from_std(file), MAX_PAYLOAD_BYTES).err_into().boxed()
}

pub fn content_from(bytes: impl Into<Bytes>) -> Content {
    futures::stream::iter([Ok(bytes.into())]).boxed()
}

/// The guest has ended, hangs or broke the protocol. After any other error the guest is still usable.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct GuestLost(pub String);

/// Marks an error as [`GuestLost`].
pub fn lost(error: anyhow::Error) -> anyhow::Error {
    GuestLost(format!("{error:#}")).into()
}

fn protocol_error() -> anyhow::Error {
    lost(anyhow!("the guest broke the protocol"))
}

/// What a Run has changed, as reported by its guest.
pub struct DiffReport {
    pub diff: Diff,
    /// Why the patch is incomplete, if it is.
    pub patch_error: Option<String>,
}

/// A client for the agent in one guest.
pub struct Agent {
    link: Client,
    lease: Lease,
}

impl Agent {
    pub fn new(stream: UnixStream, lease: Lease) -> Self {
        Self { link: Client::new(stream), lease }
    }

    /// Resolves with a [`GuestLost`] error once the stream to the guest has closed.
    pub async fn closed(&self) -> anyhow::Error {
        self.link.closed().await;
        lost(anyhow!("the guest ended"))
    }

    /// False once the agent has detached or the guest has ended.
    pub fn is_connected(&self) -> bool {
        !self.link.is_closed()
    }

    pub async fn prepare(&self, prepare: Prepare) -> Result<()> {
        expect_done(self.call(Request::Prepare(prepare), SLOW_TIMEOUT).await?)
    }

    /// Sets the guest's clock and reseeds its random number generator, after a suspension.
    pub async fn refresh(&self) -> Result<()> {
        let now = SystemTime::now();
        expect_done(self.call(Request::Refresh { now, entropy: rand::random() }, FAST_TIMEOUT).await?)
    }

    /// Ends the session. The agent then sends nothing more, and waits for a new greeting.
    pub async fn detach(&self) -> Result<()> {
        self.with_timeout(FAST_TIMEOUT, async {
            let _channel = self.send_request(Request::Detach).await?;
            self.link.closed().await;
            Ok(())
        })
        .await
    }

    /// Freezes the volume until [`Self::resume`].
    pub async fn freeze_until_resume(&self) -> Result<()> {
        expect_done(self.call(Request::FreezeUntilResume, SLOW_TIMEOUT).await?)
    }

    pub async fn resume(&self, resume: Resume) -> Result<()> {
        expect_done(self.call(Request::Resume(resume), SLOW_TIMEOUT).await?)
    }

    /// Whether a process that was given secrets is still there.
    pub async fn has_secret_holders(&self) -> Result<bool> {
        self.has_any(Request::HasSecretHolders).await
    }

    pub async fn set_processes_frozen(&self, frozen: bool) -> Result<()> {
        expect_done(self.call(Request::SetProcessesFrozen(frozen), SLOW_TIMEOUT).await?)
    }

    pub async fn has_running_processes(&self) -> Result<bool> {
        self.has_any(Request::HasRunningProcesses).await
    }

    /// Sends a request that is answered by a count.
    async fn count(&self, request: Request, limit: Duration) -> Result<u64> {
        match self.call(request, limit).await? {
            Reply::Count(count) => Ok(count),
            _ => Err(protocol_error()),
        }
    }

    async fn has_any(&self, request: Request) -> Result<bool> {
        Ok(self.count(request, FAST_TIMEOUT).await? > 0)
    }

    pub async fn measure_usage(&self) -> Result<Usage> {
        match self.call(Request::MeasureUsage, FAST_TIMEOUT).await? {
            Reply::Usage(usage) => Ok(usage),
            _ => Err(protocol_error()),
        }
    }

    pub async fn end_processes(&self) -> Result<()> {
        expect_done(self.call(Request::EndProcesses, FAST_TIMEOUT).await?)
    }

    /// Flushes the volume. `filesystem` is the volume's filesystem, if the host has it mounted.
    pub async fn flush(&self, filesystem: Option<&Filesystem>) -> Result<VolumeChanges> {
        match (self.call(Request::Flush, SLOW_TIMEOUT).await?, filesystem) {
            (Reply::VolumeChanges(written), None) => Ok(written),
            (Reply::Done, Some(filesystem)) => tokio::task::block_in_place(|| filesystem.flush()),
            _ => Err(protocol_error()),
        }
    }

    /// Does `work` while the volume is frozen.
    pub async fn while_frozen<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.with_timeout(SLOW_TIMEOUT + FAST_TIMEOUT, async {
            let mut channel = self.send_request(Request::Freeze).await?;
            expect_done(receive_reply(&mut channel).await?)?;
            let result = work.await;
            channel.send(&Input::Thaw).await.map_err(lost)?;
            expect_done(receive_reply(&mut channel).await?)?;
            result
        })
        .await
    }

    /// Returns the count that the agent answers with.
    pub async fn edit(&self, edit: Edit, content: Option<Content>) -> Result<u64> {
        self.call_with_content(Request::Edit(edit), content).await
    }

    /// Has a spare guest prepare a scratch volume and unpack `template` there, so that a real start is
    /// faster.
    pub async fn warm_up(&self, sandbox: Prepare, template: Vec<u8>) -> Result<()> {
        self.call_with_content(Request::WarmUp(sandbox), Some(content_from(template))).await?;
        Ok(())
    }

    /// Sends a request, and then `content` if the agent asks for it. Returns the count in the reply.
    async fn call_with_content(&self, request: Request, content: Option<Content>) -> Result<u64> {
        let mut channel = self.open(request).await?;
        let mut reply = self.with_timeout(SLOW_TIMEOUT, receive_reply(&mut channel)).await?;
        if let (Reply::Ready, Some(content)) = (&reply, content) {
            self.send_content(&mut channel, content).await?;
            reply = self.with_timeout(SLOW_TIMEOUT, receive_reply(&mut channel)).await?;
        }
        if let Reply::Count(count) = reply { Ok(count) } else { Err(protocol_error()) }
    }

    /// The caller reads the replies with [`Self::next_reply`], and must check them.
    pub async fn open(&self, request: Request) -> Result<Channel> {
        self.with_timeout(FAST_TIMEOUT, self.send_request(request)).await
    }

    pub async fn next_reply(&self, replies: &mut Channel) -> Result<Reply> {
        self.with_timeout(SLOW_TIMEOUT, replies.receive()).await
    }

    /// Reads a small file in the working folder. `None` if the file does not exist.
    pub async fn read_file(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let query = Query::Read { path: path.into(), part: Part::Bytes, if_none_match: Vec::new() };
        let mut replies = self.open(Request::Query(query)).await?;
        let mut content = Vec::new();
        let mut has_file_info = false;
        loop {
            match self.next_reply(&mut replies).await? {
                Reply::File(_) if !has_file_info => has_file_info = true,
                Reply::Output(piece)
                    if !piece.is_empty() && content.len() + piece.len() <= FILE_LIMIT as usize =>
                {
                    content.extend(piece)
                }
                Reply::Done => return Ok(Some(content)),
                Reply::Refused(Refused { refusal: RefusalKind::NotFound, .. }) => return Ok(None),
                _ => bail!("{path} is not a file of at most 1 MiB"),
            }
        }
    }

    async fn send_content(&self, channel: &mut Channel, mut content: Content) -> Result<()> {
        while let Some(mut bytes) = tokio::time::timeout(SLOW_TIMEOUT, content.try_next()).await?? {
            while !bytes.is_empty() {
                let piece = Input::Data(bytes.split_to(bytes.len().min(MAX_PAYLOAD_BYTES)));
                self.with_timeout(SLOW_TIMEOUT, async { channel.send(&piece).await.map_err(lost) }).await?;
            }
        }
        self.with_timeout(SLOW_TIMEOUT, async { channel.send(&Input::End).await.map_err(lost) }).await
    }

    /// Brings the diff base up to date with the working folder. `filesystem` is as in [`Self::flush`].
    pub async fn update_diff_base(&self, filesystem: Option<&Filesystem>) -> Result<()> {
        self.with_timeout(SLOW_TIMEOUT, async {
            let mut channel = self.send_base_update(Request::UpdateDiffBase, filesystem).await?;
            expect_done(receive_reply(&mut channel).await?)
        })
        .await
    }

    /// Sends a request that updates the diff base. A container's agent first asks for the written paths,
    /// which the host tracks.
    async fn send_base_update(&self, request: Request, filesystem: Option<&Filesystem>) -> Result<Channel> {
        let mut channel = self.send_request(request).await?;
        if let Some(filesystem) = filesystem {
            if receive_reply(&mut channel).await? != Reply::Ready {
                return Err(protocol_error());
            }
            let written_paths = tokio::task::block_in_place(|| filesystem.take_written_paths());
            self.send_content(&mut channel, content_from(written_paths)).await?;
        }
        Ok(channel)
    }

    /// Reports what differs from the diff base, and updates the base. The patch goes to `on_output`.
    pub async fn diff(
        &self,
        filesystem: Option<&Filesystem>,
        filter: DiffFilter,
        mut on_output: impl FnMut(&[u8]),
    ) -> Result<DiffReport> {
        self.with_timeout(SLOW_TIMEOUT, async {
            let mut channel = self.send_base_update(Request::Diff(filter), filesystem).await?;
            let mut diff = Diff::default();
            let mut path_bytes = 0;
            loop {
                let (files, more) = match receive_reply(&mut channel).await? {
                    Reply::Changes { files, more } => (files, more),
                    Reply::Output(piece) => {
                        on_output(&piece);
                        continue;
                    }
                    Reply::NoPatch(cause) => return Ok(DiffReport { diff, patch_error: Some(cause) }),
                    last => return expect_done(last).map(|()| DiffReport { diff, patch_error: None }),
                };
                diff.truncated |= more;
                for (path, change) in files {
                    path_bytes += path.len();
                    if path.contains('\0') {
                        return Err(protocol_error());
                    } else if path_bytes > DIFF_BYTES_LIMIT || diff.files.len() == DIFF_FILE_LIMIT {
                        diff.truncated = true;
                        break;
                    }
                    let change = match change {
                        agent::Change::Added => Change::Added,
                        agent::Change::Modified => Change::Modified,
                        agent::Change::Deleted => Change::Deleted,
                    };
                    diff.files.push(ChangedFile { path, change });
                }
            }
        })
        .await
    }

    /// Sends a request, and waits for its only reply.
    async fn call(&self, request: Request, limit: Duration) -> Result<Reply> {
        self.with_timeout(limit, async { receive_reply(&mut self.send_request(request).await?).await }).await
    }

    /// Sends a request on a new channel.
    async fn send_request(&self, request: Request) -> Result<Channel> {
        let mut channel = self.link.open().await.map_err(lost)?;
        channel.send(&request).await.map_err(lost)?;
        Ok(channel)
    }

    /// Fails with [`GuestLost`] if `work` takes longer than `limit`.
    async fn with_timeout<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let timed_out = || Err(lost(anyhow!("the guest did not answer within {} s", limit.as_secs())));
        self.lease.timeout(limit, work).await.unwrap_or_else(timed_out)
    }
}

/// Receives a reply. A failure or refusal becomes an error.
async fn receive_reply(channel: &mut Channel) -> Result<Reply> {
    match channel.receive().await.map_err(lost)? {
        Reply::Failed(cause) => bail!(cause.chars().take(1000).collect::<String>()),
        Reply::Refused(refused) => bail!(Failure::from(refused)),
        reply => Ok(reply),
    }
}

fn expect_done(reply: Reply) -> Result<()> {
    if reply == Reply::Done { Ok(()) } else { Err(protocol_error()) }
}
