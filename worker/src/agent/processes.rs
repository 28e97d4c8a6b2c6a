//! The requests about the processes in the guest's table.

use anyhow::Result;
use berm_protocol::agent::processes::{Control, ProcessRequest, Selector, Spawn};
use berm_protocol::agent::{Exit, Reply, Request};
use berm_types::id::ProcessId;

use super::{Agent, FAST_TIMEOUT, SLOW_TIMEOUT, protocol_error, receive_reply};

impl Agent {
    /// Returns the pid. The start waits while the volume is frozen.
    pub async fn spawn(&self, spawn: Spawn) -> Result<i32> {
        let request = Request::Process(ProcessRequest::Start(spawn.into()));
        let Reply::Count(pid) = self.call(request, SLOW_TIMEOUT).await? else { return Err(protocol_error()) };
        pid.try_into().map_err(|_| protocol_error())
    }

    /// Returns the guest's reply unchecked.
    pub async fn control_process(&self, process: Selector, control: Control) -> Result<Reply> {
        let request = Request::Process(ProcessRequest::Control { process, control });
        self.with_timeout(FAST_TIMEOUT, async { self.send_request(request).await?.receive().await }).await
    }

    /// Waits without a deadline until one of the processes has ended.
    pub async fn await_exit(&self, ids: &[ProcessId]) -> Result<(ProcessId, Option<Exit>)> {
        let request = ProcessRequest::AwaitExit(ids.iter().map(ProcessId::to_string).collect());
        let mut channel = self.send_request(Request::Process(request)).await?;
        let Reply::ProcessEnded { id: ended, exit } = receive_reply(&mut channel).await? else {
            return Err(protocol_error());
        };
        let id = ids.iter().find(|id| id.as_str() == ended).ok_or_else(protocol_error)?;
        Ok((id.clone(), exit))
    }
}
