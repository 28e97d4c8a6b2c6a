//! PID 1 of every sandbox. It serves one worker over one byte stream, and exits when that ends.

mod children;
mod diff;
mod exec;
mod groups;
mod machine;
mod port;
mod requests;
mod workdir;

use std::sync::Arc;

use anyhow::Result;
use berm_guest::link;
use berm_guest::protocol::{GREETING, TRIAL_PASSED};
use tokio::io::AsyncWriteExt;

use crate::port::Port;
use crate::requests::Agent;

fn main() -> Result<()> {
    anyhow::ensure!(std::process::id() == 1, "the berm agent runs only as PID 1 of a sandbox");
    if std::env::args().any(|argument| argument == "--trial") {
        println!("{TRIAL_PASSED}");
        loop {
            std::thread::park();
        }
    }
    // A container arrives with its root assembled, and with the stream as standard input.
    let in_container = std::env::args().any(|argument| argument == "--container");
    let stream = if in_container { port::from_stdin()? } else { machine::boot()? };

    // One thread, so that a child is always registered before it can be reaped.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let agent = Arc::new(Agent::new(in_container)?);
        let mut port = Port::new(stream)?;
        port.write_all(GREETING).await?;
        link::serve(port, |channel| drop(tokio::spawn(agent.clone().answer(channel)))).await;
        // Waiting for blocking work, as returning would, could keep a dead worker's sandbox alive.
        std::process::exit(0)
    })
}
