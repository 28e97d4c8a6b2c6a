//! An App's server: at most one, which outlives the request that started it.

use std::io::{self, PipeReader, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use berm_guest::link::{Channel, INBOUND_LIMIT, MESSAGE_LIMIT, Socket, relay};
use berm_guest::protocol::{Exec, Prepare, Reply, SERVER_PORT};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::children::Children;
use crate::groups::Group;
use crate::{exec, shell};

const OUTPUT_BYTES: usize = MESSAGE_LIMIT / 2;

pub struct Server {
    started: Mutex<Option<(Group, PipeReader)>>,
    connections: Arc<Semaphore>,
}

impl Default for Server {
    fn default() -> Self {
        Self { started: Mutex::default(), connections: Arc::new(Semaphore::new(INBOUND_LIMIT)) }
    }
}

impl Server {
    fn started(&self) -> MutexGuard<'_, Option<(Group, PipeReader)>> {
        self.started.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_running(&self) -> bool {
        self.started().as_ref().is_some_and(|(group, _)| group.tasks() > 0)
    }

    pub fn start(&self, exec: &Exec, sandbox: &Prepare, children: &Children) -> Result<()> {
        let group = Group::create()?;
        let starting = shell::command(exec, sandbox, &group).and_then(|mut command| {
            let output = exec::pipe_output(command.stdin(Stdio::null()), exec, sandbox)?;
            rustix::io::ioctl_fionbio(&output, true)?;
            // The pipe holds the output until the worker fetches it.
            rustix::pipe::fcntl_setpipe_size(&output, OUTPUT_BYTES).ok();
            children.spawn(command).context("start the shell")?;
            *self.started() = Some((group.clone(), output));
            Ok(())
        });
        tokio::spawn(group.retire());
        starting
    }

    pub async fn end(&self) {
        let group = self.started().as_ref().map(|(group, _)| group.clone());
        if let Some(group) = group {
            group.kill().await;
        }
    }

    pub fn output(&self) -> Reply {
        let (running, mut output) = (self.is_running(), Vec::new());
        if let Some((_, pipe)) = &*self.started() {
            pipe.take(OUTPUT_BYTES as u64).read_to_end(&mut output).ok();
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
                .send(&Reply::Server { running: self.is_running(), output: Default::default() })
                .await;
        };
        channel.send(&Reply::Ready).await?;
        Ok(relay(&mut channel, &mut socket).await?)
    }
}
