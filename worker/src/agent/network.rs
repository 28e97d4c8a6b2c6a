//! The requests that carry traffic, and those about an App's server.

use anyhow::Result;
use berm_protocol::agent::{Exec, NetworkRequest, Reply, Request, SERVER_PORT, TerminalSize};
use berm_protocol::link::{Channel, Duplex};
use bytes::Bytes;
use tokio::io::AsyncWriteExt;

use super::{Agent, FAST_TIMEOUT, expect_done, protocol_error, receive_reply};

pub struct ServerOutput {
    pub is_running: bool,
    /// What the server has printed since the last request.
    pub output: Bytes,
}

/// Nothing accepts connections on the port.
pub struct NotListening {
    /// Whether an App's server may yet open its port.
    pub server_is_running: bool,
}

impl Agent {
    /// Waits without a deadline, even while the guest is suspended.
    pub async fn next_network_request(&self) -> Result<(NetworkRequest, Box<dyn Duplex>)> {
        let mut channel = self.send_request(Request::NextNetworkRequest).await?;
        let Reply::NetworkRequest(request) = receive_reply(&mut channel).await? else {
            return Err(protocol_error());
        };
        Ok((request, Box::new(channel)))
    }

    pub async fn start_server(&self, exec: Exec) -> Result<()> {
        expect_done(self.call(Request::StartServer(exec), FAST_TIMEOUT).await?)
    }

    pub async fn end_server(&self) -> Result<()> {
        expect_done(self.call(Request::EndServer, FAST_TIMEOUT).await?)
    }

    pub async fn server_output(&self) -> Result<ServerOutput> {
        let Reply::Server { running, output } = self.call(Request::ServerOutput, FAST_TIMEOUT).await? else {
            return Err(protocol_error());
        };
        Ok(ServerOutput { is_running: running, output })
    }

    pub async fn connect(&self, port: u16) -> Result<Result<Channel, NotListening>> {
        self.with_timeout(FAST_TIMEOUT, async {
            let mut channel = self.send_request(Request::Connect(port)).await?;
            match receive_reply(&mut channel).await? {
                Reply::Ready => Ok(Ok(channel)),
                Reply::Server { running, .. } => Ok(Err(NotListening { server_is_running: running })),
                _ => Err(protocol_error()),
            }
        })
        .await
    }

    /// Checks that the server's port accepts a connection. Closes the connection cleanly, because a reset
    /// upsets some servers.
    pub async fn probe_server(&self) -> Result<Result<(), NotListening>> {
        match self.connect(SERVER_PORT).await? {
            Ok(mut channel) => {
                let closing = async {
                    channel.shutdown().await.ok();
                    Ok(Ok(()))
                };
                self.with_timeout(FAST_TIMEOUT, closing).await
            }
            Err(not_listening) => Ok(Err(not_listening)),
        }
    }

    /// The caller reads the first reply with [`Self::next_reply`].
    pub async fn terminal(&self, exec: Exec, size: TerminalSize) -> Result<Channel> {
        self.with_timeout(FAST_TIMEOUT, self.send_request(Request::Terminal(exec, size))).await
    }
}
