//! PID 1 of every sandbox. It serves one worker at a time, and exits if that goes without leave.

mod children;
mod diff;
mod exec;
mod files;
mod groups;
mod machine;
mod network;
mod port;
mod processes;
mod requests;
mod run_folders;
mod server;
mod sessions;
mod shell;
mod terminal;
mod warm_up;
mod wire;

use std::sync::Arc;

use anyhow::Result;
use berm_protocol::link;
use berm_sandbox_os::interceptor::Sockets;

use self::port::Door;
use self::requests::Agent;

fn main() -> Result<()> {
    anyhow::ensure!(std::process::id() == 1, "the berm agent runs only as PID 1 of a sandbox");
    let role = std::env::args().next_back().unwrap_or_default();
    let door = match &*role {
        // A container arrives with its root assembled.
        "--container" => Door::stdin()?,
        "--vsock" => machine::boot(true).and_then(|()| Door::vsock())?,
        _ => machine::boot(false).and_then(|()| Door::serial())?,
    };

    let sockets = (role != "--container").then(Sockets::open).transpose()?;

    // One thread, so that a child is always registered before it can be reaped.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let agent = Arc::new(Agent::new(sockets)?);
        let answer = |channel| drop(tokio::spawn(agent.clone().answer(channel)));
        while link::serve(door.await_worker().await?, answer, agent.detaching.notified()).await {}
        // Waiting for blocking work, as returning would, could keep a dead worker's sandbox alive.
        std::process::exit(0)
    })
}
