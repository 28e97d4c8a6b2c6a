//! The worker's side of the agent protocol. The guest is hostile: every answer has a deadline,
//! a size limit and a check.

#[cfg(test)]
mod fuzz;
mod network;
pub mod profile;

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail};
use berm_protocol::agent::{
    self, DIFF_FILE_LIMIT, Exec, Exit, FREEZE_LIMIT, Input, Prepare, Reply, Request, Written,
};
use berm_protocol::files::{Edit, FILE_LIMIT, Part, Query, Refusal, Refused};
use berm_protocol::link::{Channel, Client, PIECE_BYTES};
use berm_sandbox_os::volume::Filesystem;
use berm_types::failure::Failure;
use berm_types::runs::{Change, ChangedFile, Diff};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::net::UnixStream;
use tokio_util::io::ReaderStream;

use crate::lease::Lease;

/// For requests that take no time in a guest that works.
const PROMPT: Duration = Duration::from_secs(60);
/// For requests that read or write much of a volume.
const SLOW: Duration = FREEZE_LIMIT;
/// The paths that a diff lists take at most this much.
const DIFF_BYTES_LIMIT: usize = 4 << 20;

/// Bytes on their way to a guest or the store.
pub type Content = BoxStream<'static, Result<Bytes>>;

pub fn content_of(file: std::fs::File) -> Content {
    ReaderStream::with_capacity(tokio::fs::File::from_std(file), PIECE_BYTES).err_into().boxed()
}

pub fn content_from(bytes: impl Into<Bytes>) -> Content {
    futures::stream::iter([Ok(bytes.into())]).boxed()
}

/// The guest has ended, hangs or breaks the protocol. Any other error leaves it usable.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct GuestLost(pub String);

pub fn lost(error: anyhow::Error) -> anyhow::Error {
    GuestLost(format!("{error:#}")).into()
}

fn unexpected() -> anyhow::Error {
    lost(anyhow!("the guest broke the protocol"))
}

/// What a Run has changed, as its guest tells it.
pub struct Report {
    pub diff: Diff,
    /// Why the patch is not whole.
    pub patch_error: Option<String>,
}

pub struct Agent {
    link: Client,
    lease: Lease,
}

impl Agent {
    pub fn new(stream: UnixStream, lease: Lease) -> Self {
        Self { link: Client::new(stream), lease }
    }

    pub async fn closed(&self) -> anyhow::Error {
        self.link.closed().await;
        lost(anyhow!("the guest ended"))
    }

    pub async fn prepare(&self, prepare: Prepare) -> Result<()> {
        done(self.call(Request::Prepare(prepare), SLOW).await?)
    }

    pub async fn refresh(&self) -> Result<()> {
        let now = SystemTime::now();
        done(self.call(Request::Refresh { now, entropy: rand::random() }, PROMPT).await?)
    }

    /// Leaves the agent waiting for a greeting, with nothing more to say on its stream.
    pub async fn detach(&self) -> Result<()> {
        self.within(PROMPT, async {
            let _channel = self.ask(Request::Detach).await?;
            self.link.closed().await;
            Ok(())
        })
        .await
    }

    pub async fn set_processes_frozen(&self, frozen: bool) -> Result<()> {
        done(self.call(Request::SetProcessesFrozen(frozen), SLOW).await?)
    }

    pub async fn has_running_processes(&self) -> Result<bool> {
        match self.call(Request::HasRunningProcesses, PROMPT).await? {
            Reply::Count(count) => Ok(count > 0),
            _ => Err(unexpected()),
        }
    }

    pub async fn end_processes(&self) -> Result<()> {
        done(self.call(Request::EndProcesses, PROMPT).await?)
    }

    /// `filesystem` is that of the volume, if the host has it mounted.
    pub async fn flush(&self, filesystem: Option<&Filesystem>) -> Result<Written> {
        match (self.call(Request::Flush, SLOW).await?, filesystem) {
            (Reply::Written(written), None) => Ok(written),
            (Reply::Done, Some(filesystem)) => tokio::task::block_in_place(|| filesystem.flush()),
            _ => Err(unexpected()),
        }
    }

    /// Does `work` while the volume is frozen.
    pub async fn frozen<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.within(SLOW + PROMPT, async {
            let mut channel = self.ask(Request::Freeze).await?;
            done(reply(&mut channel).await?)?;
            let result = work.await;
            channel.send(&Input::Thaw).await.map_err(lost)?;
            done(reply(&mut channel).await?)?;
            result
        })
        .await
    }

    /// Runs a process to its end, or kills it once `kill` resolves. Its output goes to `take`.
    pub async fn exec(
        &self,
        exec: Exec,
        input: Option<Content>,
        kill: impl Future<Output = ()>,
        mut take: impl FnMut(&[u8]),
    ) -> Result<Exit> {
        let (limit, mut room) = (exec.timeout + PROMPT, exec.output_limit);
        let mut channel = self
            .within(PROMPT, self.ask(Request::Exec(Exec { takes_input: input.is_some(), ..exec })))
            .await?;
        if let Some(input) = input {
            self.feed(&mut channel, input).await?;
        }
        self.within(limit, async {
            tokio::select! {
                exit = collect(&mut channel, &mut room, &mut take) => return exit,
                () = kill => {}
            }
            let killing = async {
                channel.send(&Input::Kill).await.ok();
                collect(&mut channel, &mut room, &mut take).await
            };
            self.within(PROMPT, killing).await
        })
        .await
    }

    /// Returns the count that the agent answers with.
    pub async fn edit(&self, edit: Edit, content: Option<Content>) -> Result<u64> {
        self.offer(Request::Edit(edit), content).await
    }

    pub async fn rehearse(&self, sandbox: Prepare, template: Vec<u8>) -> Result<()> {
        self.offer(Request::WarmUp(sandbox), Some(content_from(template))).await.map(drop)
    }

    async fn offer(&self, request: Request, content: Option<Content>) -> Result<u64> {
        let mut channel = self.within(PROMPT, self.ask(request)).await?;
        let mut answer = self.within(SLOW, reply(&mut channel)).await?;
        if let (Reply::Ready, Some(content)) = (&answer, content) {
            self.feed(&mut channel, content).await?;
            answer = self.within(SLOW, reply(&mut channel)).await?;
        }
        if let Reply::Count(count) = answer { Ok(count) } else { Err(unexpected()) }
    }

    /// The answers are to be read with [`Self::next`], and are for the caller to check.
    pub async fn query(&self, query: Query) -> Result<Channel> {
        self.within(PROMPT, self.ask(Request::Query(query))).await
    }

    pub async fn next(&self, answers: &mut Channel) -> Result<Reply> {
        self.within(SLOW, answers.receive()).await
    }

    /// A small file in the working folder, if it exists.
    pub async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let (mut answers, mut content) = (
            self.query(Query::Read { path: path.into(), part: Part::Bytes, unless: Vec::new() }).await?,
            Vec::new(),
        );
        let mut described = false;
        loop {
            match self.next(&mut answers).await? {
                Reply::File(_) if !described => described = true,
                Reply::Output(piece)
                    if !piece.is_empty() && content.len() + piece.len() <= FILE_LIMIT as usize =>
                {
                    content.extend(piece)
                }
                Reply::Done => return Ok(Some(content)),
                Reply::Refused(Refused { refusal: Refusal::NotFound, .. }) => return Ok(None),
                _ => bail!("{path} is not a file of at most 1 MiB"),
            }
        }
    }

    async fn feed(&self, channel: &mut Channel, mut content: Content) -> Result<()> {
        while let Some(mut bytes) = tokio::time::timeout(SLOW, content.try_next()).await?? {
            while !bytes.is_empty() {
                let piece = Input::Data(bytes.split_to(bytes.len().min(PIECE_BYTES)));
                self.within(SLOW, async { channel.send(&piece).await.map_err(lost) }).await?;
            }
        }
        self.within(SLOW, async { channel.send(&Input::End).await.map_err(lost) }).await
    }

    /// `filesystem` is that of the volume, if the host has it mounted.
    pub async fn rebase(&self, filesystem: Option<&Filesystem>) -> Result<()> {
        self.within(SLOW, async { done(reply(&mut self.advance(Request::Rebase, filesystem).await?).await?) })
            .await
    }

    async fn advance(&self, request: Request, filesystem: Option<&Filesystem>) -> Result<Channel> {
        let mut channel = self.ask(request).await?;
        if let Some(filesystem) = filesystem {
            if reply(&mut channel).await? != Reply::Ready {
                return Err(unexpected());
            }
            let touches = tokio::task::block_in_place(|| filesystem.take_written_paths());
            self.feed(&mut channel, content_from(touches)).await?;
        }
        Ok(channel)
    }

    /// The patch goes to `take`.
    pub async fn diff(
        &self,
        filesystem: Option<&Filesystem>,
        secrets: Vec<(String, String)>,
        mut take: impl FnMut(&[u8]),
    ) -> Result<Report> {
        self.within(SLOW, async {
            let mut channel = self.advance(Request::Diff(secrets), filesystem).await?;
            let (mut diff, mut bytes) = (Diff::default(), 0);
            loop {
                let (files, more) = match reply(&mut channel).await? {
                    Reply::Changes { files, more } => (files, more),
                    Reply::Output(piece) => {
                        take(&piece);
                        continue;
                    }
                    Reply::NoPatch(cause) => return Ok(Report { diff, patch_error: Some(cause) }),
                    last => return done(last).map(|()| Report { diff, patch_error: None }),
                };
                diff.truncated |= more;
                for (path, change) in files {
                    bytes += path.len();
                    if path.contains('\0') {
                        return Err(unexpected());
                    } else if bytes > DIFF_BYTES_LIMIT || diff.files.len() == DIFF_FILE_LIMIT {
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

    async fn call(&self, request: Request, limit: Duration) -> Result<Reply> {
        self.within(limit, async { reply(&mut self.ask(request).await?).await }).await
    }

    async fn ask(&self, request: Request) -> Result<Channel> {
        let mut channel = self.link.open().await.map_err(lost)?;
        channel.send(&request).await.map_err(lost)?;
        Ok(channel)
    }

    async fn within<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = || Err(lost(anyhow!("the guest did not answer within {} s", limit.as_secs())));
        self.lease.timeout(limit, work).await.unwrap_or_else(late)
    }
}

async fn reply(channel: &mut Channel) -> Result<Reply> {
    match channel.receive().await.map_err(lost)? {
        Reply::Failed(cause) => bail!(cause.chars().take(1000).collect::<String>()),
        Reply::Refused(refused) => bail!(Failure::from(refused)),
        reply => Ok(reply),
    }
}

fn done(reply: Reply) -> Result<()> {
    if reply == Reply::Done { Ok(()) } else { Err(unexpected()) }
}

async fn collect(channel: &mut Channel, room: &mut usize, take: &mut impl FnMut(&[u8])) -> Result<Exit> {
    loop {
        match reply(channel).await? {
            Reply::Output(piece) => {
                *room = room.checked_sub(piece.len()).ok_or_else(unexpected)?;
                take(&piece);
            }
            Reply::Exit(exit) => return Ok(exit),
            _ => return Err(unexpected()),
        }
    }
}
