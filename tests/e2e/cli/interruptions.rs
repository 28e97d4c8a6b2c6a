//! Ctrl-C, and an API that is lost halfway.

use berm_harness::{Client, Cluster, Fate, Process, Setup, Tap};
use rustix::process::Signal;

use super::User;

/// A user whose requests pass through the tap.
pub fn tapped(berm: &Cluster) -> (Tap, User) {
    let api_address = berm.url.trim_start_matches("http://");
    let tap = Tap::before(api_address.parse().unwrap());
    let user = User::new(&Client::new(&format!("http://{}", tap.address), &berm.token));
    (tap, user)
}

fn await_start(process: &Process) {
    process.await_line("its output", |line| (line == "begun").then_some(()));
}

#[test]
fn output_is_live_and_ctrl_c_cancels_the_run_but_only_leaves_one_that_is_watched() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    let environment = berm.environment();
    let status = || environment.get("/runs").data(200)[0]["status"].clone();
    let mut run = user.start("berm run test 'echo kept >file; echo begun; sleep 600'");
    await_start(&run);
    let mut watcher = user.start("berm env output test");
    await_start(&watcher);
    watcher.end(Signal::INT);
    assert_eq!(status(), "running");
    assert_eq!(run.end(Signal::INT).code(), Some(130));
    assert_eq!(status(), "cancelled");
    assert_eq!(environment.sh("pgrep sleep || cat file"), "kept");

    let app = berm.app();
    let mut command = user.start("berm app run test 'touch begun; sleep 50'");
    berm_harness::wait_until("the command", || app.get("/files/begun").status == 200);
    assert_eq!(command.end(Signal::INT).code(), Some(130), "{}", command.log());
}

#[test]
fn a_lost_answer_is_asked_for_again_and_nothing_is_done_twice() {
    let berm = Setup::containers().start();
    let (tap, user) = tapped(&berm);
    // Requests other than GET take turns: the answer is lost, the request is refused, the request passes.
    let mut count = 0;
    tap.on_steps(move |line| {
        if line.starts_with("GET") {
            return Fate::Pass;
        }
        count += 1;
        [Fate::Pass, Fate::LoseAnswer, Fate::Refuse(502)][count % 3]
    });
    let script = "mkdir from; echo 0 >from/log; berm env create base --from from; berm run base 'echo 1 >>log'; berm env fork base child";
    user.sh(script);
    assert_eq!(user.sh("berm run child xargs -a log; berm env list --json | jq length"), "0 1\n2");

    tap.on_steps(|line| if line.starts_with("POST") { Fate::LoseAnswer } else { Fate::Pass });
    user.fails("berm run --retry-seconds 1 --key mine base 'echo 2 >>log; xargs <log'", 125, "--key mine");
    tap.pass_all();
    assert_eq!(user.sh("berm run --key mine base 'echo 2 >>log; xargs <log'"), "0 1 2");
    user.fails("berm run --key mine base other", 125, "idempotency_conflict");

    tap.on_steps(|line| if line.starts_with("PUT") { Fate::LoseAnswer } else { Fate::Pass });
    user.fails("berm env create half --from from --key half --retry-seconds 0", 1, "--key half");
    tap.pass_all();
    user.fails(
        "echo changed >from/log; berm env create half --from from --key half",
        1,
        "idempotency_conflict",
    );
    assert_eq!(user.sh("berm run half cat log"), "0");
}

#[test]
fn output_goes_on_from_where_it_was_when_the_api_comes_back() {
    let mut berm = Setup::containers().start();
    let user = User::new(&berm);
    let environment = berm.environment();
    let run = user.start("berm run test 'echo begun; until [ -e go ]; do sleep 0.1; done; echo ended'");
    await_start(&run);
    berm.end("api", Signal::KILL);
    // The new API listens on the old API's address.
    berm.set("LISTEN", berm.url.replace("http://", ""));
    berm.start_api("api");
    environment.request("PUT", "/files/go?immediate=true").body("text/plain", "").send().expect(200);
    berm_harness::wait_until("its end", || !run.pid.is_alive());
    assert_eq!(run.log(), "begun\nended\n");
}
