//! An App's server process. There is at most one, and it outlives the request that started it.

use std::io::{self, PipeReader, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Prepare, Reply, SERVER_PORT};
use berm_protocol::link::{Channel, INBOUND_LIMIT, MESSAGE_LIMIT, Socket, relay};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};

use crate::cgroup::Cgroup;
use crate::reaper::Reaper;
use crate::{exec, shell};

/// How much of the server's output is buffered, and sent in one reply.
const OUTPUT_BYTES: usize = MESSAGE_LIMIT / 2;

pub struct AppServer {
    process: Mutex<Option<ServerProcess>>,
    connections: Arc<Semaphore>,
}

struct ServerProcess {
    cgroup: Cgroup,
    output: PipeReader,
    shell_exit: oneshot::Receiver<u8>,
    /// The shell's exit code, once received from `shell_exit`.
    exit_code: Option<u8>,
    /// Whether a connection to the server has ever succeeded.
    has_listened: bool,
}

impl Default for AppServer {
    fn default() -> Self {
        Self { process: Mutex::default(), connections: Arc::new(Semaphore::new(INBOUND_LIMIT)) }
    }
}

impl AppServer {
    fn process(&self) -> MutexGuard<'_, Option<ServerProcess>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the server may still open its port. Once the shell has exited, its background processes count
    /// only if the exit code was 0 and nothing has listened yet.
    fn may_yet_listen(&self) -> bool {
        self.process().as_mut().is_some_and(|server| {
            server.exit_code = server.exit_code.or(server.shell_exit.try_recv().ok());
            server.cgroup.is_populated()
                && server.exit_code.is_none_or(|code| code == 0 && !server.has_listened)
        })
    }

    pub fn start(&self, exec: &Exec, sandbox: &Prepare, reaper: &Reaper) -> Result<()> {
        let cgroup = Cgroup::create()?;
        let result = shell::command(exec, sandbox, &cgroup).and_then(|mut command| {
            let output = exec::pipe_output(command.stdin(Stdio::null()))?;
            rustix::io::ioctl_fionbio(&output, true)?;
            // The pipe holds the output until the worker fetches it.
            rustix::pipe::fcntl_setpipe_size(&output, OUTPUT_BYTES).ok();
            let (_, shell_exit) = reaper.spawn(command).context("start the shell")?;
            *self.process() = Some(ServerProcess {
                cgroup: cgroup.clone(),
                output,
                shell_exit,
                exit_code: None,
                has_listened: false,
            });
            Ok(())
        });
        tokio::spawn(cgroup.remove_when_empty(sandbox.task_limits));
        result
    }

    pub async fn end(&self) {
        let cgroup = self.process().as_ref().map(|server| server.cgroup.clone());
        if let Some(cgroup) = cgroup {
            cgroup.kill().await;
        }
    }

    /// Takes what the server has printed since the last call.
    pub fn output(&self) -> Reply {
        let mut running = false;
        let mut output = Vec::new();
        if let Some(server) = &*self.process() {
            running = server.cgroup.is_populated();
            (&server.output).take(OUTPUT_BYTES as u64).read_to_end(&mut output).ok();
        }
        Reply::Server { running, output: output.into() }
    }

    /// Connects to whatever listens on the port. A server that binds `localhost` may get either address.
    pub async fn connect(&self, mut channel: Channel) -> Result<()> {
        let addresses: [SocketAddr; 2] =
            [(Ipv4Addr::LOCALHOST, SERVER_PORT).into(), (Ipv6Addr::LOCALHOST, SERVER_PORT).into()];
        let connecting = async {
            let permit = self.connections.clone().try_acquire_owned().map_err(io::Error::other)?;
            Socket::new(TcpStream::connect(&addresses[..]).await?, Some(permit))
        };
        let Ok(mut socket) = connecting.await else {
            return channel
                .send(&Reply::Server { running: self.may_yet_listen(), output: Default::default() })
                .await;
        };
        if let Some(server) = self.process().as_mut() {
            server.has_listened = true;
        }
        channel.send(&Reply::Ready).await?;
        Ok(relay(&mut channel, &mut socket).await?)
    }
}
