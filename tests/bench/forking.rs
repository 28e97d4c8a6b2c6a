//! Starting from a checkpoint of the workspace: many at once, from the store, and at ten times the size.

use std::cell::RefCell;
use std::io::{BufRead, BufReader};
use std::time::Instant;

use berm_harness::{Environment, bash, in_parallel, text};
use serde_json::json;

use crate::encryption::{self, Direction};
use crate::figures::{in_turns, milliseconds, print_as_long, print_sooner};
use crate::saving::checkpoint;
use crate::workspace::{CHANGE, Workspace, change_one_file};

const FORKS: usize = 100;

fn fork_and_run(source: &Environment) -> Environment {
    let child = source.fork();
    change_one_file(&child);
    child
}

/// Times a script in a new folder beside the tree. The folder is kept, because ext4 is slow to make
/// files where it has just removed some.
fn copying(workspace: &Workspace, script: &str) -> f64 {
    let folder = tempfile::tempdir_in(&workspace.folder).unwrap().keep();
    bash("/", "sync");
    let time = milliseconds(|| bash(&folder, script));
    bash("/", "sync");
    time
}

/// Makes `count` forks at once, each with a first Run, and returns the elapsed milliseconds per fork.
fn forking(workspace: &Workspace, source: &Environment, count: usize) -> f64 {
    let mut children = Vec::new();
    let time = milliseconds(|| children = in_parallel(count, |_| fork_and_run(source)));
    workspace.delete(&children);
    time / count as f64
}

pub fn many(workspace: &mut Workspace) {
    let ours = || forking(workspace, &workspace.source, FORKS);
    let theirs = || copying(workspace, "cp -a ../tree .; sync");
    let times = in_turns(3, [&ours, &theirs]);
    print_sooner(&format!("each of {FORKS} forks, to its first Run's end"), "cp -a and sync", &times);
}

pub fn fetching(workspace: &mut Workspace) {
    let source_bytes =
        format!("SELECT stored_bytes FROM sandboxes WHERE owner_id = '{}'", workspace.source.id);
    let source_bytes = workspace.berm.database.sql(&source_bytes)[0].parse().unwrap();
    let workspace = RefCell::new(workspace);
    let ours = || {
        let mut workspace = workspace.borrow_mut();
        // Empty the worker's cache, so that the fork has to fetch from the store.
        workspace.berm.stop_worker(1);
        bash(workspace.berm.worker_folder(1), "rm -r volumes*; sync");
        workspace.berm.start_worker(1);
        forking(&workspace, &workspace.source, 1)
    };
    let theirs = || copying(&workspace.borrow(), "tar --zstd -xf ../tree.tar.zst");
    let times = in_turns(3, [&ours, &theirs]);
    print_sooner("a first Run on a worker with nothing cached", "unpacking a tar.zst", &times);
    encryption::print_share(Direction::Open, source_bytes, times[0].median());
}

/// The time from `began` until a Run's first output has come.
fn first_output(environment: &Environment, began: Instant) -> f64 {
    let run = environment.submit(json!({ "command": format!("echo ready; {CHANGE}") }));
    let events = environment.client.request("GET", &format!("/v1/runs/{}/events", text(&run["id"]))).stream();
    assert!(BufReader::new(events).lines().any(|line| line.unwrap() == "event: output"));
    let time = began.elapsed().as_secs_f64() * 1000.0;
    assert_eq!(environment.settled(&run)["checkpoint"]["status"], "ready");
    time
}

/// A fork of the workspace that holds `copies` further copies of the tree.
fn fork_with_copies(workspace: &Workspace, copies: usize) -> Environment {
    let source = workspace.source.fork();
    // Each copy has its own Run, since a diff must be made within five minutes.
    for copy in 0..copies {
        source.sh(&format!("mkdir copy-{copy}; cp -a [0-9]* copy-{copy}"));
    }
    change_one_file(&source);
    source
}

pub fn scaling(workspace: &mut Workspace) {
    // Side 0 has 10 GiB, and side 1 has 1 GiB.
    let sources = [fork_with_copies(workspace, 9), fork_with_copies(workspace, 0)];
    bash("/", "sync");
    let compare = |measure: &str, time: &dyn Fn(usize) -> f64| {
        let times = in_turns(19, [&|| time(0), &|| time(1)]);
        print_as_long(&format!("{measure} of 10 GiB"), "of 1 GiB", &times);
    };
    compare("a fork to its first command", &|side| {
        let began = Instant::now();
        let child = sources[side].fork();
        let time = first_output(&child, began);
        workspace.delete(&[child]);
        time
    });
    let save = |source: &Environment| source.post("/checkpoints", json!({ "name": "x" })).send().data(201);
    let targets = [save(&sources[0]), save(&sources[1])];
    compare("a rollback to its first command", &|side| {
        let began = Instant::now();
        sources[side].post("/rollbacks", json!({ "snapshotId": targets[side]["id"] })).send().expect(200);
        let time = first_output(&sources[side], began);
        workspace.settle();
        time
    });
    compare("a checkpoint", &|side| checkpoint(workspace, &sources[side]));
    workspace.delete(&sources);
}
