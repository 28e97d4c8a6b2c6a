//! Checkpoints that a worker has on its disk.

use std::fs;
use std::path::Path;

use berm_harness::{Client, Cluster, Environment, Setup, in_parallel, text};
use serde_json::{Value, json};

use super::clear_cache;

const SUM: &str = "cat f* | sha1sum";

fn setup() -> Setup {
    Setup::containers().set("METRICS_LISTEN", "127.0.0.1:0")
}

fn is_patch(file: &Path) -> bool {
    file.extension().is_some_and(|it| it == "undo")
}

/// From the store, since the worker started.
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

fn fork_at(environment: &Environment, run: &Value) -> Environment {
    let child = environment.fork_with(json!({ "name": "x", "snapshotId": run["checkpoint"]["snapshotId"] }));
    assert_eq!(child.run(SUM)["output"], run["output"]);
    child
}

#[test]
fn every_earlier_checkpoint_is_rebuilt_without_the_store_and_equals_the_stored_one() {
    let mut berm = setup().start();
    let environment = berm.environment();
    let runs: Vec<_> = (0..12).map(|round| edit(&environment, round)).collect();
    assert!(berm.volumes(1, "cached").iter().filter(|file| is_patch(file)).count() >= 10);

    berm.stop_worker(1);
    berm.start_worker(1);
    for round in [5, 0, 10, 4, 11, 7] {
        fork_at(&environment, &runs[round]).stop();
    }
    let rollback = json!({ "snapshotId": runs[2]["checkpoint"]["snapshotId"] });
    environment.post("/rollbacks", rollback).send().expect(200);
    assert_eq!(environment.run(SUM)["output"], runs[2]["output"]);
    assert_eq!(fetches(&berm), 0);

    // Without the whole ones, the patches are of no use.
    let cached = berm.volumes(1, "cached");
    cached.iter().filter(|file| !is_patch(file)).for_each(|file| drop(fs::remove_file(file)));
    for round in [1, 6, 11] {
        fork_at(&environment, &runs[round]).stop();
    }
    assert_eq!(fetches(&berm), 3);
}

#[test]
fn a_patch_that_is_cut_short_gives_way_to_the_store() {
    let berm = setup().start();
    let environment = berm.environment();
    let [_, earlier, _] = [0, 1, 2].map(|round| edit(&environment, round));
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
    let cache = berm.volumes(1, "cached")[0].parent().unwrap().to_owned();
    fs::rename(&cache, cache.with_extension("away")).unwrap();
    let refused = [0, 1].map(|round| edit(&environment, round));
    berm.worker(1).await_entry("a checkpoint is stored, but not cached");
    fs::rename(cache.with_extension("away"), &cache).unwrap();
    let cached = [2, 3].map(|round| edit(&environment, round));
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
    let [.., shared] = [0, 1, 2].map(|round| edit(&environment, round));
    let child = environment.fork();
    // This starts it, and takes no checkpoint.
    child.request("GET", "/files/f").send().expect(200);
    let later = [3, 4].map(|round| edit(&environment, round));
    let own = edit(&child, 5);
    for is_cached in [true, false] {
        for (source, run) in [(&environment, &shared), (&environment, &later[1]), (&child, &own)] {
            if !is_cached {
                clear_cache(&berm, 1);
            }
            fork_at(source, run).stop();
        }
    }
    // Its last checkpoint has been evicted under it.
    fork_at(&environment, &edit(&environment, 6));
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
