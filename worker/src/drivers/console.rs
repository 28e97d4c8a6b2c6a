//! What a guest and its runtime print.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Line;

/// How much of the console is kept, and the most that is read in a [`CONSOLE_PAUSE`].
const CONSOLE_BYTES: usize = 4096;
const CONSOLE_PAUSE: Duration = Duration::from_millis(20);

pub struct Console(watch::Receiver<VecDeque<u8>>);

impl Console {
    /// Also returns where to print.
    pub fn new() -> Result<(Self, OwnedFd)> {
        let (line, output) = Line::new()?;
        let mut stream = line.stream()?;
        let (sender, receiver) = watch::channel(VecDeque::new());
        tokio::spawn(async move {
            let mut buffer = [0; CONSOLE_BYTES];
            while let Ok(length @ 1..) = stream.read(&mut buffer).await {
                sender.send_modify(|tail| {
                    tail.extend(&buffer[..length]);
                    tail.drain(..tail.len().saturating_sub(CONSOLE_BYTES));
                });
                sleep(CONSOLE_PAUSE).await;
            }
        });
        Ok((Self(receiver), output))
    }

    /// Waits until one of `phrases` shows, and returns it; `None` if the console closes first.
    pub async fn shows<'a>(&self, phrases: &[&'a str]) -> Option<&'a str> {
        let found = |tail: &VecDeque<u8>| phrases.iter().copied().find(|phrase| text(tail).contains(phrase));
        let mut receiver = self.0.clone();
        receiver.wait_for(|tail| found(tail).is_some()).await.ok().and_then(|tail| found(&tail))
    }

    /// The last lines, less the kernel's, whose panic only says that the agent has exited.
    pub async fn last_words(&self) -> String {
        timeout(10 * CONSOLE_PAUSE, self.shows(&[])).await.ok();
        let text = text(&self.0.borrow());
        let (kernel, others): (Vec<_>, Vec<_>) = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .partition(|line| line.starts_with('['));
        let lines = if others.is_empty() { kernel } else { others };
        lines[lines.len().saturating_sub(5)..].join(" ")
    }

    /// Adds the last words to an error.
    pub async fn explain<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Ok(value) => Ok(value),
            Err(error) => Err(anyhow::anyhow!("{error:#} ({})", self.last_words().await)),
        }
    }
}

fn text(tail: &VecDeque<u8>) -> String {
    String::from_utf8_lossy(&Vec::from(tail.clone())).into_owned()
}
