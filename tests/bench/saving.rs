//! Runs and checkpoints of the workspace, beside restic and as an Environment grows old.

use std::cell::Cell;
use std::fs;

use berm_harness::Environment;
use serde_json::json;

use crate::encryption::{self, Direction};
use crate::figures::{in_turns, milliseconds, print_as_long, print_sooner};
use crate::runc::Runc;
use crate::workspace::{CHANGE, Workspace, change_one_file};

const EARLIER_CHECKPOINTS: usize = 1000;
/// Ways to change a file: a verb, and the start of a command that the file's path completes. Each
/// earlier checkpoint follows such a change to eight files, anywhere in the workspace.
const EDITS: [(&str, &str); 2] = [("overwrite", "echo $RANDOM 1<>"), ("replace", "sed -i 1i$RANDOM ")];

fn random_mib() -> Vec<u8> {
    rand::random_iter().take(1 << 20).collect()
}

/// Times a checkpoint of 1 MiB that does not compress. The write is not timed.
pub fn checkpoint(workspace: &Workspace, environment: &Environment) -> f64 {
    environment
        .request("PUT", "/files/data")
        .body("application/octet-stream", random_mib())
        .send()
        .expect(200);
    let time = milliseconds(|| environment.post("/checkpoints", json!({})).send().data(201));
    workspace.settle();
    time
}

pub fn runs(workspace: &mut Workspace) {
    let environment = workspace.source.fork();
    let runc = Runc::start(&workspace.tree());
    let ours = || {
        let time = milliseconds(|| change_one_file(&environment));
        environment.await_state("paused");
        workspace.settle();
        time
    };
    let theirs = || milliseconds(|| (runc.sh(CHANGE), workspace.restic_backup()));
    print_sooner("a Run on a paused Environment", "runc exec and restic", &in_turns(9, [&ours, &theirs]));
    workspace.delete(&[environment]);
}

pub fn checkpoints(workspace: &mut Workspace) {
    let environment = workspace.source.fork();
    let most_added = Cell::new(0);
    let stored = || workspace.stored_bytes();
    let ours = || {
        let before = stored();
        let time = checkpoint(workspace, &environment);
        let added = stored() - before;
        most_added.set(added.max(most_added.get()));
        time
    };
    let theirs = || {
        fs::write(workspace.tree().join("data"), random_mib()).unwrap();
        milliseconds(|| workspace.restic_backup())
    };
    let times = in_turns(9, [&ours, &theirs]);
    print_sooner("a checkpoint of 1 MiB", "restic", &times);
    println!("  it stores at most {:.1} MiB", most_added.get() as f64 / f64::from(1 << 20));
    encryption::print_share(Direction::Seal, most_added.get(), times[0].median());
    workspace.delete(&[environment]);
}

/// Each round of Runs without a wait is long enough for the work that they put off to catch up with them.
fn compare_with_rested_runs(workspace: &Workspace, environment: &Environment, script: &str) {
    let mean_of = |count: u32, time_run: &dyn Fn() -> f64| {
        workspace.settle();
        (0..count).map(|_| time_run()).sum::<f64>() / f64::from(count)
    };
    let at_once = || milliseconds(|| environment.sh(script));
    let rested = || {
        workspace.settle();
        at_once()
    };
    let times = in_turns(3, [&|| mean_of(50, &at_once), &|| mean_of(8, &rested)]);
    print_as_long("a further Run with no wait before it", "after a rest", &times);
}

pub fn aging(workspace: &mut Workspace) {
    for (verb, edit) in EDITS {
        let script =
            format!("for n in {{1..8}}; do {edit}$((RANDOM % 30))/$((RANDOM % 100))/$((RANDOM % 10)); done");
        let old = workspace.source.fork();
        let time = milliseconds(|| {
            for _ in 0..EARLIER_CHECKPOINTS {
                old.sh(&script);
            }
        });
        println!(
            "  {EARLIER_CHECKPOINTS} Runs that {verb} scattered files took {:.0} ms each",
            time / EARLIER_CHECKPOINTS as f64
        );
        compare_with_rested_runs(workspace, &old, &script);
        let new = workspace.source.fork();
        let times = in_turns(29, [&|| checkpoint(workspace, &old), &|| checkpoint(workspace, &new)]);
        print_as_long("a checkpoint after those", "when new", &times);
        workspace.delete(&[old, new]);
    }
}
