//! Reaping. As PID 1 the agent inherits every orphan, so it alone waits for processes.

use std::collections::HashMap;
use std::io;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Clone, Default)]
pub struct Children(Arc<Mutex<HashMap<u32, oneshot::Sender<u8>>>>);

impl Children {
    pub fn start_reaping() -> io::Result<Self> {
        let children = Self::default();
        let (mut exits, waiting) = (signal(SignalKind::child())?, children.0.clone());
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    let code =
                        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                    let mut waiting = waiting.lock().unwrap_or_else(PoisonError::into_inner);
                    if let Some(waiter) = waiting.remove(&pid.as_raw_pid().cast_unsigned()) {
                        waiter.send(code.unwrap_or(255) as u8).ok();
                    }
                }
            }
        });
        Ok(children)
    }

    /// Returns the child, and its exit code to come: 128 + N after signal N.
    pub fn spawn(&self, mut command: Command) -> io::Result<(Child, oneshot::Receiver<u8>)> {
        let child = command.spawn()?;
        let (waiter, code) = oneshot::channel();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(child.id(), waiter);
        Ok((child, code))
    }
}
