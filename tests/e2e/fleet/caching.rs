//! Checkpoints that a worker has on its disk.

use std::fs;
use std::path::Path;

use berm_harness::{Client, Cluster, Environment, Setup, in_parallel, text};
use serde_json::{Value, json};

use super::clear_cache;

/// Prints one checksum over all the files that `edit` makes.
const SUM: &str = "cat f* | sha1sum";

fn setup() -> Setup {
    Setup::containers().set("METRICS_LISTEN", "127.0.0.1:0")
}

fn is_patch(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "undo")
}

/// How many checkpoints worker 1 has fetched from the store since the worker started.
fn fetches(berm: &Cluster) -> u32 {
    let address = berm.worker(1).await_entry("serving metrics")["address"].take();
    let metrics = Client::new(&format!("http://{}", text(&address)), "").get("/metrics").bytes;
    let count = |line: &str| line.strip_prefix("berm_checkpoint_fetches_total ")?.parse().ok();
    String::from_utf8_lossy(&metrics).lines().find_map(count).unwrap_or(0)
}

/// Makes one file, overwrites part of another and deletes a third.
fn edit(environment: &Environment, round: usize) -> Value {
    environment.run(&format!(
        "RANDOM={round}; head -c $((RANDOM * 30)) /dev/urandom >f{round}; rm -f f$((RANDOM % 12))
         dd if=/dev/urandom of=f bs=999 count=9 seek=$((RANDOM % 4000)) conv=notrunc status=none; {SUM}"
    ))
}

/// Forks at the Run's checkpoint, and requires the checksum that the Run printed.
fn fork_at(environment: &Environment, run: &Value) -> Environment {
    let child = environment.fork_with(json!({ "name": "x", "snapshotId": run["checkpoint"]["snapshotId"] }));
    assert_eq!(child.run(SUM)["output"], run["output"]);
    child
}

#[test]
fn every_earlier_checkpoint_is_rebuilt_without_the_store_and_equals_the_stored_one() {
    let mut berm = setup().start();
    let environment = berm.environment();
    let mut runs = Vec::new();
    for round in 0..12 {
        runs.push(edit(&environment, round));
    }
    let patches = berm.volumes(1, "cached").iter().filter(|file| is_patch(file)).count();
    assert!(patches >= 10);

    berm.stop_worker(1);
    berm.start_worker(1);
    for round in [5, 0, 10, 4, 11, 7] {
        fork_at(&environment, &runs[round]).stop();
    }
    let rollback = json!({ "snapshotId": runs[2]["checkpoint"]["snapshotId"] });
    environment.post("/rollbacks", rollback).send().expect(200);
    assert_eq!(environment.run(SUM)["output"], runs[2]["output"]);
    assert_eq!(fetches(&berm), 0);

    // Without the whole volumes, the patches are of no use.
    for file in berm.volumes(1, "cached") {
        if !is_patch(&file) {
            fs::remove_file(file).ok();
        }
    }
    for round in [1, 6, 11] {
        fork_at(&environment, &runs[round]).stop();
    }
    assert_eq!(fetches(&berm), 3);
}

#[test]
fn a_patch_that_is_cut_short_gives_way_to_the_store() {
    let berm = setup().start();
    let environment = berm.environment();
    edit(&environment, 0);
    let earlier = edit(&environment, 1);
    edit(&environment, 2);
    environment.stop();
    for patch in berm.volumes(1, "cached").iter().filter(|file| is_patch(file)) {
        fs::File::options().write(true).open(patch).unwrap().set_len(4096).unwrap();
    }
    fork_at(&environment, &earlier);
    berm.worker(1).await_entry("a cached checkpoint was not rebuilt");
    assert_eq!(fetches(&berm), 1);
}

#[test]
fn checkpoints_are_whole_while_the_cache_refuses_them_and_after() {
    let berm = setup().expecting(&["stored, but not cached"]).start();
    let environment = berm.environment();
    environment.run("touch f");
    // The worker caches a checkpoint after it has answered.
    let cached_file = berm_harness::wait_for("a cached checkpoint", || berm.volumes(1, "cached").pop());
    let cache = cached_file.parent().unwrap().to_owned();
    // While the cache's folder is away, nothing can be cached.
    let away = cache.with_extension("away");
    fs::rename(&cache, &away).unwrap();
    let refused = [edit(&environment, 0), edit(&environment, 1)];
    berm.worker(1).await_entry("a checkpoint is stored, but not cached");
    fs::rename(&away, &cache).unwrap();
    let cached = [edit(&environment, 2), edit(&environment, 3)];
    for run in cached.iter().chain(&refused) {
        fork_at(&environment, run).stop();
    }
    clear_cache(&berm, 1);
    fork_at(&environment, &cached[1]);
}

#[test]
fn a_source_that_goes_on_changes_nothing_under_a_running_fork() {
    let berm = setup().start();
    let environment = berm.environment();
    edit(&environment, 0);
    edit(&environment, 1);
    let shared = edit(&environment, 2);
    let child = environment.fork();
    // A read starts the child, and takes no checkpoint.
    child.request("GET", "/files/f").send().expect(200);
    edit(&environment, 3);
    let later = edit(&environment, 4);
    let own = edit(&child, 5);
    for is_cached in [true, false] {
        for (source, run) in [(&environment, &shared), (&environment, &later), (&child, &own)] {
            if !is_cached {
                clear_cache(&berm, 1);
            }
            fork_at(source, run).stop();
        }
    }
    // The source goes on, although its last checkpoint has been evicted from the cache.
    let after_eviction = edit(&environment, 6);
    fork_at(&environment, &after_eviction);
    assert_eq!(fetches(&berm), 3);
}

#[test]
fn many_forks_of_an_uncached_checkpoint_fetch_it_once() {
    let berm = setup().start();
    let environment = berm.environment();
    let run = environment.run(&format!("head -c 64M /dev/urandom >f; {SUM}"));
    environment.stop();
    clear_cache(&berm, 1);
    in_parallel(8, |_| fork_at(&environment, &run));
    assert_eq!(fetches(&berm), 1);
}
