//! The API's calls about a process in a running guest.

use std::time::Duration;

use anyhow::{Result, ensure};
use berm_protocol::agent::Reply;
use berm_protocol::agent::processes::{Control, OutputRequest, PROCESS_LIMIT};
use berm_protocol::link::Channel;
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{ConnectionAction, SEND_LIMIT, refuse_too_many_connections, send};
use crate::agent::Agent;

/// Concurrent readers of output, per guest.
const READER_LIMIT: usize = PROCESS_LIMIT + 64;
/// Concurrent writes of input per guest, and as many other controls. Further ones wait.
const CONTROLS_AT_ONCE: usize = 32;
/// While a process is quiet, empty output shows the API that the worker is still there.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(15);

pub struct ProcessCalls {
    readers: Semaphore,
    /// Input can wait for a long time, and must not hold up the signal that would end the wait.
    inputs: Semaphore,
    other_controls: Semaphore,
}

impl Default for ProcessCalls {
    fn default() -> Self {
        Self {
            readers: Semaphore::new(READER_LIMIT),
            inputs: Semaphore::new(CONTROLS_AT_ONCE),
            other_controls: Semaphore::new(CONTROLS_AT_ONCE),
        }
    }
}

impl ProcessCalls {
    pub(super) async fn send_output(
        &self,
        agent: &Agent,
        request: OutputRequest,
        caller: &mut Channel,
    ) -> Result<ConnectionAction> {
        let Ok(_slot) = self.readers.try_acquire() else {
            let message = format!("The output of the Environment's processes has {READER_LIMIT} readers.");
            return refuse_too_many_connections(caller, message).await;
        };
        let mut replies = agent.process_output(request).await?;
        let mut reply = agent.next_reply(&mut replies).await?;
        loop {
            let is_last = !matches!(reply, Reply::Count(_) | Reply::Output(_));
            send(caller, reply).await?;
            if is_last {
                return Ok(ConnectionAction::Reuse);
            }
            reply = tokio::select! {
                next = timeout(HEARTBEAT_EVERY, replies.receive()) => next.unwrap_or(Ok(Reply::Output(Bytes::new())))?,
                // The API sends nothing during this call, so whatever arrives means that it has hung up.
                _ = caller.receive::<()>() => return Ok(ConnectionAction::Close),
            };
        }
    }

    pub(super) async fn control(
        &self,
        agent: &Agent,
        id: String,
        caller: &mut Channel,
    ) -> Result<ConnectionAction> {
        send(caller, Reply::Ready).await?;
        let control = timeout(SEND_LIMIT, caller.receive()).await??;
        let slots = match control {
            Control::Input(_) | Control::CloseInput => &self.inputs,
            Control::Resize(_) | Control::Signal(_) => &self.other_controls,
        };
        let _slot = slots.acquire().await?;
        let reply = agent.control_process(id, control).await?;
        ensure!(
            matches!(reply, Reply::Done | Reply::Refused(_) | Reply::Failed(_)),
            "the guest broke the protocol"
        );
        send(caller, reply).await?;
        Ok(ConnectionAction::Reuse)
    }
}
