//! Forks and checkpoints with memory.

use std::cell::RefCell;

use berm_harness::{Cluster, Environment, Setup, microvm_driver, mirror_addresses, output_of, wait_until};
use serde_json::{Value, json};

use crate::figures::{Samples, in_turns, milliseconds, print_as_long, print_sooner};

const FORKS: usize = 20;
const DOCKERFILE: &str =
    "FROM default\nRUN apt-get update -qq && apt-get install -qq --no-install-recommends python3-pandas\n";
/// Writes a CSV file of 100 MiB.
const MAKE_TABLE: &str = r#"python3 -c '
import random
rows = "".join(f"{n},{random.random():.9f},{random.randrange(10**9)},name-{random.randrange(1000)}\n" for n in range(30000))
with open("table.csv", "w") as table:
    table.write("id,share,amount,name\n")
    while table.tell() < 100 << 20:
        table.write(rows)'"#;
/// Answers each line of its input with the size of the table.
const SERVICE: &str = r#"exec python3 -uc '
import sys, pandas
table = pandas.read_csv("table.csv")
for line in sys.stdin:
    print(line.strip(), len(table))'"#;
/// Holds 512 MiB that do not compress, and replaces the next 10 MiB of them for each line of its input.
const HOLDER: &str = r#"exec python3 -uc '
import random, sys
data = bytearray()
for _ in range(512):
    data += random.randbytes(1 << 20)
for turn, line in enumerate(sys.stdin):
    data[turn * 10 << 20 : (turn + 1) * 10 << 20] = random.randbytes(10 << 20)
    print(line.strip(), "done")'"#;

/// Gives the service a line, and waits for its answer.
fn ask(environment: &Environment) {
    let service = environment.process_named("service");
    let question = berm_types::id::random_text(12);
    wait_until("the service", || service.write(&format!("{question}\n"), "").status == 200);
    let answers = std::io::BufReader::new(service.request("GET", "/output?follow=true").stream());
    assert!(std::io::BufRead::lines(answers).any(|line| line.unwrap().starts_with(&question)));
}

fn start_service(environment: &Environment, command: &str) {
    environment.spawn(json!({ "name": "service", "command": command, "stdin": true, "restart": true }));
    ask(environment);
}

fn checkpoint_with_memory(environment: &Environment) -> Value {
    environment.post("/checkpoints", json!({ "memory": true })).send().data(201)["id"].take()
}

fn delete(environment: &Environment) {
    environment.request("DELETE", "").send().expect(200);
}

/// The share of the host's memory that all guests take together. Pages that they share count once.
fn guests_mib(berm: &Cluster) -> f64 {
    berm.guests(1).iter().map(|guest| guest.memory_kib("Pss") as f64 / 1024.0).sum()
}

/// The image is built in a container, because apt is slow under emulation.
fn cluster_with_pandas() -> Cluster {
    let mut berm = Setup::containers().set("EGRESS_ALLOW_PRIVATE", mirror_addresses()).start();
    let context = tempfile::tempdir().unwrap();
    std::fs::write(context.path().join("Dockerfile"), DOCKERFILE).unwrap();
    output_of(berm.cli(&["image", "build", "pandas"]).arg(context.path()));
    berm.reconfigure(|setup| setup.driver(&microvm_driver()).set("CAPACITY_MIB", 2048 * (FORKS + 2)));
    berm
}

pub fn forks() {
    let berm = cluster_with_pandas();
    let source = berm.environment_with(json!({ "name": "source", "image": "pandas" }));
    source.sh(MAKE_TABLE);
    start_service(&source, SERVICE);
    let checkpoint = checkpoint_with_memory(&source);
    source.stop();

    let answering_fork = |memory: bool| {
        let fork = source.fork_with(json!({ "name": "fork", "snapshotId": checkpoint, "memory": memory }));
        fork.post("/start", json!({})).send().expect(200);
        ask(&fork);
        fork
    };
    let separate_mib = RefCell::new(Vec::new());
    let time_to_answer = |memory: bool| {
        let mut fork = None;
        let time = milliseconds(|| fork.insert(answering_fork(memory)).id.len());
        if !memory {
            separate_mib.borrow_mut().push(guests_mib(&berm));
        }
        delete(&fork.unwrap());
        wait_until("the guest to end", || berm.guests(1).is_empty());
        time
    };
    let times = in_turns(3, [&|| time_to_answer(true), &|| time_to_answer(false)]);
    print_sooner("a fork with memory, until its service answers", "a plain fork", &times);

    let forks: Vec<_> = (0..FORKS).map(|_| answering_fork(true)).collect();
    let shared = guests_mib(&berm);
    let separate = FORKS as f64 * Samples::from_iter(separate_mib.take()).median();
    println!(
        "  {FORKS} such forks take {shared:.0} MiB; {FORKS} times a plain fork: {separate:.0} MiB; {:.2}× as much",
        shared / separate
    );
    forks.iter().for_each(delete);
}

pub fn checkpoints() {
    let berm = Setup::new(&microvm_driver()).start();
    let stored_mib =
        || berm.database.sql("SELECT sum(bytes) / 1048576.0 FROM objects")[0].parse::<f64>().unwrap();
    let mut first_times = Vec::new();
    let mut second_times = Vec::new();
    let mut second_mib = Vec::new();
    for _ in 0..3 {
        let environment = berm.environment();
        start_service(&environment, HOLDER);
        first_times.push(milliseconds(|| checkpoint_with_memory(&environment)));
        ask(&environment);
        let before = stored_mib();
        second_times.push(milliseconds(|| checkpoint_with_memory(&environment)));
        second_mib.push(stored_mib() - before);
        environment.stop();
    }
    let times = [second_times, first_times].map(Samples::from_iter);
    print_as_long("a second checkpoint, after 10 MiB of 512 have changed", "the first", &times);
    println!("  the second stores {:.1} MiB", Samples::from_iter(second_mib).median());
}
