//! One account's reads and Runs, while another floods the API and asks for all the memory.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use berm_harness::{Client, Setup, text};
use serde_json::json;

use crate::figures::{Samples, milliseconds};

const WORKER_SANDBOXES: usize = 8;
const FLOOD_THREADS: usize = 64;
const TURNS: usize = 5;
const READS_PER_TURN: usize = 200;
const RUNS_PER_TURN: usize = 40;

/// Runs `work` while the client lists its Environments as fast as it can. Returns how many lists were served.
fn during_flood(client: &Client, work: impl FnOnce()) -> usize {
    let is_over = AtomicBool::new(false);
    let served = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for _ in 0..FLOOD_THREADS {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    let mut body = client.request("GET", "/v1/environments?limit=100").stream();
                    std::io::copy(&mut body, &mut std::io::sink()).unwrap();
                    served.fetch_add(1, SeqCst);
                }
            });
        }
        while served.load(SeqCst) < FLOOD_THREADS {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        work();
        is_over.store(true, SeqCst);
    });
    served.into_inner()
}

pub fn run() {
    let berm = Setup::containers().set("CAPACITY_MIB", WORKER_SANDBOXES * 2048).start();
    let quiet = berm.stranger().environment();
    quiet.sh("true");
    let source = berm.environment();
    source.sh("true");
    let forks: Vec<_> = (0..100).map(|_| source.fork()).collect();

    // Index 0 is with the flood, and index 1 without.
    let mut reads = [Vec::new(), Vec::new()];
    let mut runs = [Vec::new(), Vec::new()];
    let mut measure = |side: usize| {
        reads[side].extend((0..READS_PER_TURN).map(|_| milliseconds(|| quiet.read())));
        runs[side].extend((0..RUNS_PER_TURN).map(|_| milliseconds(|| quiet.sh("date +%N >file"))));
    };
    let mut lists = 0;
    for _ in 0..TURNS {
        measure(1);
        let hogs = &forks[..2 * WORKER_SANDBOXES];
        let sleeps: Vec<_> = hogs.iter().map(|fork| fork.submit(json!({ "command": "sleep 600" }))).collect();
        lists += during_flood(&berm, || measure(0));
        for (fork, run) in hogs.iter().zip(&sleeps).rev() {
            berm.post(&format!("/v1/runs/{}/cancel", text(&run["id"])), json!({})).send();
            fork.stop();
        }
    }
    for (what, times) in [("a read", reads), ("a short Run", runs)] {
        let [flooded, calm] = times.map(Samples::from_iter);
        println!(
            "  {what} beside the flood: {flooded}; without: {calm}; the p99 is {:.1}× as long",
            flooded.p99() / calm.p99()
        );
    }
    println!("  the flood of {FLOOD_THREADS} connections was served {lists} lists");
}
