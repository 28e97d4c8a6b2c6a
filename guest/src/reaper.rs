//! Reaps child processes. As PID 1 the agent inherits every orphan, so only this module waits for processes.

use std::collections::HashMap;
use std::io;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// Holds, by process id, where to send each spawned child's exit.
#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<HashMap<u32, oneshot::Sender<ChildExit>>>>);

pub struct ChildExit {
    /// 128 + N after signal N.
    pub code: u8,
    pub signal: Option<u8>,
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let reaper = Self::default();
        let mut exits = signal(SignalKind::child())?;
        let waiting = reaper.0.clone();
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    let signal = status.terminating_signal().map(|signal| signal as u8);
                    let code =
                        status.exit_status().map(|code| code as u8).or(signal.map(|signal| 128 + signal));
                    let mut waiting = waiting.lock().unwrap_or_else(PoisonError::into_inner);
                    if let Some(waiter) = waiting.remove(&pid.as_raw_pid().cast_unsigned()) {
                        waiter.send(ChildExit { code: code.unwrap_or(u8::MAX), signal }).ok();
                    }
                }
            }
        });
        Ok(reaper)
    }

    /// Returns the child, and a receiver for its exit.
    pub fn spawn(&self, mut command: Command) -> io::Result<(Child, oneshot::Receiver<ChildExit>)> {
        let child = command.spawn()?;
        let (waiter, exit) = oneshot::channel();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(child.id(), waiter);
        Ok((child, exit))
    }
}
