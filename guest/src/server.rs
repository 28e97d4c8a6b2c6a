//! An App's server: at most one, which outlives the request that started it.

use std::io::{self, PipeReader, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Prepare, Reply, SERVER_PORT};
use berm_protocol::link::{Channel, INBOUND_LIMIT, MESSAGE_LIMIT, Socket, relay};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};

use crate::children::Children;
use crate::groups::Group;
use crate::{exec, shell};

const OUTPUT_BYTES: usize = MESSAGE_LIMIT / 2;

pub struct Server {
    started: Mutex<Option<Started>>,
    connections: Arc<Semaphore>,
}

struct Started {
    group: Group,
    output: PipeReader,
    shell: oneshot::Receiver<u8>,
    code: Option<u8>,
    has_listened: bool,
}

impl Default for Server {
    fn default() -> Self {
        Self { started: Mutex::default(), connections: Arc::new(Semaphore::new(INBOUND_LIMIT)) }
    }
}

impl Server {
    fn started(&self) -> MutexGuard<'_, Option<Started>> {
        self.started.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What its shell has left behind counts only if that exited well, and as yet nothing has listened.
    fn may_yet_listen(&self) -> bool {
        self.started().as_mut().is_some_and(|server| {
            server.code = server.code.or(server.shell.try_recv().ok());
            server.group.is_populated() && server.code.is_none_or(|code| code == 0 && !server.has_listened)
        })
    }

    pub fn start(&self, exec: &Exec, sandbox: &Prepare, children: &Children) -> Result<()> {
        let group = Group::create()?;
        let starting = shell::command(exec, sandbox, &group).and_then(|mut command| {
            let output = exec::pipe_output(command.stdin(Stdio::null()))?;
            rustix::io::ioctl_fionbio(&output, true)?;
            // The pipe holds the output until the worker fetches it.
            rustix::pipe::fcntl_setpipe_size(&output, OUTPUT_BYTES).ok();
            let (_, shell) = children.spawn(command).context("start the shell")?;
            *self.started() =
                Some(Started { group: group.clone(), output, shell, code: None, has_listened: false });
            Ok(())
        });
        tokio::spawn(group.retire(sandbox.task_limits));
        starting
    }

    pub async fn end(&self) {
        let group = self.started().as_ref().map(|server| server.group.clone());
        if let Some(group) = group {
            group.kill().await;
        }
    }

    pub fn output(&self) -> Reply {
        let (mut running, mut output) = (false, Vec::new());
        if let Some(server) = &*self.started() {
            running = server.group.is_populated();
            (&server.output).take(OUTPUT_BYTES as u64).read_to_end(&mut output).ok();
        }
        Reply::Server { running, output: output.into() }
    }

    /// Connects to whatever listens on the port. A server that binds `localhost` may get either address.
    pub async fn connect(&self, mut channel: Channel) -> Result<()> {
        let addresses: [SocketAddr; 2] =
            [(Ipv4Addr::LOCALHOST, SERVER_PORT).into(), (Ipv6Addr::LOCALHOST, SERVER_PORT).into()];
        let connecting = async {
            let place = self.connections.clone().try_acquire_owned().map_err(io::Error::other)?;
            Socket::new(TcpStream::connect(&addresses[..]).await?, Some(place))
        };
        let Ok(mut socket) = connecting.await else {
            return channel
                .send(&Reply::Server { running: self.may_yet_listen(), output: Default::default() })
                .await;
        };
        self.started().iter_mut().for_each(|server| server.has_listened = true);
        channel.send(&Reply::Ready).await?;
        Ok(relay(&mut channel, &mut socket).await?)
    }
}
