//! Benchmarks, through the HTTP API with fsync on. Each measures its baseline in the same run.
//! Arguments pick some by name.

#![allow(clippy::unwrap_used)]

mod commands;
mod delivery;
mod figures;
mod forking;
mod recovering;
mod relaying;
mod runc;
mod saving;
mod searching;
mod starting;
mod workspace;

use std::cell::LazyCell;

use crate::workspace::Workspace;

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|it| it == name);
    let alone: [(_, fn()); _] = [
        ("starting", starting::run),
        ("idling", starting::idling),
        ("commands", commands::latency),
        ("delivery", delivery::run),
        ("history", commands::history),
        ("throughput", commands::throughput),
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
    let names: Vec<_> = alone.iter().map(|it| it.0).chain(on_workspace.iter().map(|it| it.0)).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("There is no benchmark {unknown}. They are {}.", names.join(", "));
        std::process::exit(2);
    }

    for (name, run) in alone.iter().filter(|(name, _)| is_wanted(name)) {
        println!("{name}:");
        run();
    }
    let mut workspace = LazyCell::new(Workspace::new);
    for (name, run) in on_workspace.iter().filter(|(name, _)| is_wanted(name)) {
        println!("{name}:");
        run(&mut workspace);
    }
}
