//! Benchmarks, through the HTTP API with fsync on. Each measures its baseline in the same run.
//! Arguments pick some by name.

#![allow(clippy::unwrap_used)]

mod recovering;
mod relaying;
mod searching;
mod starting;

use std::time::Instant;

const ROUNDS: usize = 9;

fn milliseconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1000.0
}

/// The median of each side. They take turns, after a round that fills the caches.
fn medians<const N: usize>(sides: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let rounds: Vec<_> = (0..=ROUNDS).map(|_| sides.map(|side| side())).collect();
    std::array::from_fn(|side| {
        let mut samples: Vec<_> = rounds[1..].iter().map(|round| round[side]).collect();
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    })
}

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let all: [(_, fn()); _] = [
        ("starting", starting::run),
        ("searching", searching::run),
        ("relaying", relaying::run),
        ("recovering", recovering::run),
    ];
    for (name, run) in all.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|it| it == name))
    {
        println!("{name}:");
        run();
    }
}
