//! Benchmarks, through the HTTP API with fsync on. Each measures its baseline in the same run.
//! Arguments pick some by name.

#![allow(clippy::unwrap_used)]

mod batches;
mod building;
mod commands;
mod database_cost;
mod delivery;
mod e2b;
mod encryption;
mod figures;
mod fleet;
mod forking;
mod memory;
mod recovering;
mod relaying;
mod runc;
mod saving;
mod searching;
mod sharing;
mod starting;
mod workspace;

use std::cell::LazyCell;

use crate::workspace::Workspace;

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|argument| argument == name);
    let alone: [(_, fn()); _] = [
        ("starting", starting::run),
        ("idling", starting::idling),
        ("memory-forks", memory::forks),
        ("memory-checkpoints", memory::checkpoints),
        ("commands", commands::latency),
        ("batches", batches::run),
        ("e2b", e2b::run),
        ("building", building::run),
        ("delivery", delivery::run),
        ("history", commands::history),
        ("throughput", commands::throughput),
        ("sharing", sharing::run),
        ("fleet", fleet::run),
        ("database", database_cost::run),
        ("searching", searching::run),
        ("relaying", relaying::run),
        ("recovering", recovering::run),
    ];
    let on_workspace: [(_, fn(&mut Workspace)); _] = [
        ("runs", saving::runs),
        ("checkpoints", saving::checkpoints),
        ("forks", forking::many),
        ("aging", saving::aging),
        ("fetching", forking::fetching),
        ("scaling", forking::scaling),
    ];
    let mut names: Vec<&str> = alone.iter().map(|(name, _)| *name).collect();
    names.extend(on_workspace.iter().map(|(name, _)| *name));
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("There is no benchmark {unknown}. They are {}.", names.join(", "));
        std::process::exit(2);
    }

    for (name, run) in alone.iter().filter(|(name, _)| is_wanted(name)) {
        println!("{name}:");
        run();
    }
    // The workspace is slow to make, so it is made only if a wanted benchmark uses it.
    let mut workspace = LazyCell::new(Workspace::new);
    for (name, run) in on_workspace.iter().filter(|(name, _)| is_wanted(name)) {
        println!("{name}:");
        run(&mut workspace);
    }
}
