//! E2B's Python SDK against berm: a command, and a large file in both directions.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use berm_harness::{Cluster, Setup, bash};

use crate::figures::{in_turns, milliseconds, print_as_long, print_sooner};
use crate::runc::Runc;

/// A Python process that has a sandbox, and times its own calls.
struct Sdk {
    python: Child,
    times: Lines<BufReader<ChildStdout>>,
}

impl Sdk {
    fn start(berm: &Cluster) -> Self {
        let mut command = berm.e2b_program("e2b-current/bin/python");
        let mut python =
            command.arg("timed_calls.py").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { times: BufReader::new(python.stdout.take().unwrap()).lines(), python }
    }

    fn time(&mut self, call: &str) -> f64 {
        writeln!(self.python.stdin.as_ref().unwrap(), "{call}").unwrap();
        self.times.next().unwrap().unwrap().parse().unwrap()
    }
}

impl Drop for Sdk {
    fn drop(&mut self) {
        // `wait` closes the standard input, which ends the program.
        self.python.wait().ok();
    }
}

pub fn run() {
    let berm = Setup::containers().start();
    let folder = tempfile::tempdir().unwrap();
    let sdk = RefCell::new(Sdk::start(&berm));
    let runc = Runc::start(folder.path());

    let ours = || sdk.borrow_mut().time("command");
    let theirs = || milliseconds(|| assert_eq!(runc.sh("echo ready"), "ready"));
    print_sooner("a command through the SDK", "runc exec", &in_turns(500, [&ours, &theirs]));

    let peaks = || ["api", "worker-1"].map(|role| berm.process(role).pid.peak_mib());
    let [api_before, worker_before] = peaks();
    bash(&folder, "head -c 1G /dev/urandom >original");
    let copy = || milliseconds(|| bash(&folder, "cp --reflink=never original copy; sync copy"));
    for (call, file) in [("upload", "original"), ("download", "returned")] {
        let ours = || sdk.borrow_mut().time(&format!("{call} {}/{file}", folder.path().display()));
        print_as_long(&format!("a 1 GiB {call}"), "cp and sync", &in_turns(1, [&ours, &copy]));
    }
    bash(&folder, "cmp original returned");
    let [api, worker] = peaks();
    println!(
        "  peak memory before and after: API {api_before} and {api} MiB; worker {worker_before} and {worker} MiB"
    );
}
