//! Keeps the end of what a guest and its runtime print, to explain failures.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::ChildSocket;

/// Enough for a kernel's report of a crash.
const KEPT_BYTES: usize = 16 << 10;
/// The most that is read at once. A [`CONSOLE_PAUSE`] follows each read, which limits the rate.
const CONSOLE_BYTES: usize = 4096;
const CONSOLE_PAUSE: Duration = Duration::from_millis(20);
/// Marks the lines of a crash report that say what went wrong, and where.
const CRASH_LINES: [&str; 4] = ["] BUG:", "] Oops:", "] RIP:", "] Kernel panic"];

/// Begins each line that cloud-hypervisor logs. It logs warnings even when all is well.
const VMM_LOG: &str = "cloud-hypervisor: ";

pub struct Console(watch::Receiver<VecDeque<u8>>);

impl Console {
    /// Also returns the descriptor that the guest prints to.
    pub fn new() -> Result<(Self, OwnedFd)> {
        let (socket, output) = ChildSocket::pair()?;
        let mut stream = socket.stream()?;
        let (sender, receiver) = watch::channel(VecDeque::new());
        tokio::spawn(async move {
            let mut buffer = [0; CONSOLE_BYTES];
            while let Ok(length @ 1..) = stream.read(&mut buffer).await {
                sender.send_modify(|tail| {
                    tail.extend(&buffer[..length]);
                    tail.drain(..tail.len().saturating_sub(KEPT_BYTES));
                });
                sleep(CONSOLE_PAUSE).await;
            }
        });
        Ok((Self(receiver), output))
    }

    /// Waits until one of `phrases` is printed, and returns that phrase. `None` if the console closes first.
    pub async fn wait_for_any<'a>(&self, phrases: &[&'a str]) -> Option<&'a str> {
        let found = |tail: &VecDeque<u8>| phrases.iter().copied().find(|phrase| text(tail).contains(phrase));
        let mut receiver = self.0.clone();
        receiver.wait_for(|tail| found(tail).is_some()).await.ok().and_then(|tail| found(&tail))
    }

    /// The lines that best explain why the guest ended. Waits briefly for the console to close.
    pub async fn failure_summary(&self) -> String {
        timeout(10 * CONSOLE_PAUSE, self.wait_for_any(&[])).await.ok();
        failure_summary(&self.0.borrow())
    }

    /// Adds [`Self::failure_summary`] to an error.
    pub async fn explain<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Ok(value) => Ok(value),
            Err(error) => Err(anyhow::anyhow!("{error:#} ({})", self.failure_summary().await)),
        }
    }
}

fn text(tail: &VecDeque<u8>) -> String {
    String::from_utf8_lossy(&Vec::from(tail.clone())).into_owned()
}

/// The last five lines from the agent or runtime, else from a crash report, else from the VMM's log, else from
/// the kernel. The agent comes before a crash, because a panic may only say that the agent has exited.
fn failure_summary(tail: &VecDeque<u8>) -> String {
    let text = text(tail);
    let first_line_is_cut = tail.len() == KEPT_BYTES;
    let whole_lines =
        text.lines().skip(first_line_is_cut.into()).map(str::trim).filter(|line| !line.is_empty());
    let (kernel, others): (Vec<_>, Vec<_>) = whole_lines.partition(|line| line.starts_with('['));
    let crash = kernel
        .iter()
        .copied()
        .filter(|line| CRASH_LINES.iter().any(|marker| line.contains(marker)))
        .collect();
    let (vmm_log, others): (Vec<_>, Vec<_>) = others.into_iter().partition(|line| line.starts_with(VMM_LOG));
    let by_preference = [others, crash, vmm_log, kernel];
    let lines = by_preference.into_iter().find(|lines| !lines.is_empty()).unwrap_or_default();
    lines[lines.len().saturating_sub(5)..].join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary_of(console: &str) -> String {
        failure_summary(&console.bytes().skip(console.len().saturating_sub(KEPT_BYTES)).collect())
    }

    #[test]
    fn the_agent_is_quoted_before_a_crash_and_a_crash_before_the_rest() {
        let noise = "[  1.0]  ? do_work+0x10/0x20\r\n";
        let crash = ["[  1.0] Oops: 0002", "[  1.0] RIP: 0010:here", "[  1.0] Kernel panic - not syncing"];
        let report = crash.map(|line| format!("{line}\r\n{}", noise.repeat(40))).concat();
        assert_eq!(summary_of(&format!("no image\r\n{report}")), "no image");
        assert_eq!(summary_of(&(noise.repeat(1000) + &report)), crash.join(" "));
        assert_eq!(summary_of(&format!("{report}{VMM_LOG}WARN: no SMT isolation\n")), crash.join(" "));
        assert_eq!(summary_of(noise), noise.trim());
        assert_eq!(summary_of(""), "");
    }
}
