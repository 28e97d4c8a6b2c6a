//! Reaps child processes. As PID 1 the agent inherits every orphan, so only this module waits for processes.

use std::collections::HashMap;
use std::io;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// Holds, by process id, where to send each spawned child's exit code.
#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<HashMap<u32, oneshot::Sender<u8>>>>);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let reaper = Self::default();
        let mut exits = signal(SignalKind::child())?;
        let waiting = reaper.0.clone();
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
        Ok(reaper)
    }

    /// Returns the child, and a receiver for its exit code, which is 128 + N after signal N.
    pub fn spawn(&self, mut command: Command) -> io::Result<(Child, oneshot::Receiver<u8>)> {
        let child = command.spawn()?;
        let (waiter, code) = oneshot::channel();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(child.id(), waiter);
        Ok((child, code))
    }
}
