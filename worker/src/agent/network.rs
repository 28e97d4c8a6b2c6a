//! The requests that carry traffic, and those about an App's server.

use anyhow::Result;
use berm_protocol::agent::{Exec, NetworkRequest, Reply, Request, Size};
use berm_protocol::link::{Channel, Duplex};
use bytes::Bytes;
use tokio::io::AsyncWriteExt;

use super::{Agent, PROMPT, done, reply, unexpected};

impl Agent {
    /// Waits for as long as it takes, also while the guest is suspended.
    pub async fn next_network_request(&self) -> Result<(NetworkRequest, Box<dyn Duplex>)> {
        let mut channel = self.ask(Request::NextNetworkRequest).await?;
        let Reply::NetworkRequest(wish) = reply(&mut channel).await? else { return Err(unexpected()) };
        Ok((wish, Box::new(channel)))
    }

    pub async fn start_server(&self, exec: Exec) -> Result<()> {
        done(self.call(Request::StartServer(exec), PROMPT).await?)
    }

    pub async fn end_server(&self) -> Result<()> {
        done(self.call(Request::EndServer, PROMPT).await?)
    }

    /// Whether it runs, and what it has printed since the last time.
    pub async fn server_output(&self) -> Result<(bool, Bytes)> {
        let Reply::Server { running, output } = self.call(Request::ServerOutput, PROMPT).await? else {
            return Err(unexpected());
        };
        Ok((running, output))
    }

    /// A connection to the server's port, or else whether the server runs.
    pub async fn connect(&self) -> Result<Result<Channel, bool>> {
        self.within(PROMPT, async {
            let mut channel = self.ask(Request::Connect).await?;
            match reply(&mut channel).await? {
                Reply::Ready => Ok(Ok(channel)),
                Reply::Server { running, .. } => Ok(Err(running)),
                _ => Err(unexpected()),
            }
        })
        .await
    }

    /// As [`Self::connect`], and ends the connection well, because a reset upsets some servers.
    pub async fn knock(&self) -> Result<Result<(), bool>> {
        match self.connect().await? {
            Ok(mut channel) => self.within(PROMPT, async { Ok(channel.shutdown().await.or(Ok(()))) }).await,
            Err(running) => Ok(Err(running)),
        }
    }

    /// The first answer is to be read with [`Self::next`].
    pub async fn terminal(&self, exec: Exec, size: Size) -> Result<Channel> {
        self.within(PROMPT, self.ask(Request::Terminal(exec, size))).await
    }
}
