//! PID 1 of every sandbox. The agent serves one worker at a time, and exits if that worker disconnects
//! without first sending `Detach`.

mod app_data;
mod app_image;
mod app_server;
mod async_file;
mod blocking_channel;
mod builds;
mod cgroup;
mod diff;
mod docker;
mod exec;
mod files;
mod filesystem;
mod freezer;
mod microvm;
mod modules;
mod network;
mod ports;
mod privileges;
mod processes;
mod reaper;
mod requests;
mod run_folders;
mod secret_holders;
mod sessions;
mod shell;
mod terminal;
mod transport;
mod usage;
mod users;
mod warm_up;
mod wiping;

use std::sync::Arc;

use anyhow::Result;
use berm_protocol::link;
use berm_sandbox_os::interceptor::Sockets;

use self::modules::VsockModules;
use self::requests::Agent;
use self::transport::Transport;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    if let [program, .., module] = &arguments[..]
        && program == modules::LOADER
    {
        return modules::load_on_demand(module);
    }
    anyhow::ensure!(std::process::id() == 1, "the berm agent runs only as PID 1 of a sandbox");
    let mode = arguments.last().cloned().unwrap_or_default();
    let transport = match &*mode {
        // The worker has already assembled a container's root filesystem.
        "--container" => Transport::stdin()?,
        "--vsock" => {
            microvm::boot(VsockModules::Load)?;
            Transport::vsock()?
        }
        _ => {
            microvm::boot(VsockModules::Skip)?;
            Transport::serial()?
        }
    };

    let sockets = if mode == "--container" { None } else { Some(Sockets::open()?) };

    // One thread, so that a child is always registered before it can be reaped.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let agent = Arc::new(Agent::new(sockets)?);
        let answer = |channel| {
            tokio::spawn(agent.clone().answer(channel));
        };
        loop {
            let stream = transport.await_worker().await?;
            let detached = link::serve(stream, answer, agent.detaching.notified()).await;
            if !detached {
                // Returning would wait for blocking tasks, which could keep a dead worker's sandbox alive.
                std::process::exit(0);
            }
            wiping::wipe_stack();
        }
    })
}
