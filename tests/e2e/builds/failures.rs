//! Builds that fail, are cancelled, or lose their client, their API or their worker.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use berm_harness::{output_of, text, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{Project, build_with, log_of, run_in, setup};

#[test]
fn a_failed_step_names_its_line_shows_its_output_and_leaves_the_old_image() {
    let berm = setup().start();
    let project = Project::new("FROM default\nRUN echo old >/version\n");
    project.build(&berm, "app", &[]);
    for (step, expected) in [
        (
            "RUN echo the cause >&2; exit 3",
            "Line 4 (RUN echo the cause >&2; exit 3): it exited with code 3. (build_failed)\nthe cause",
        ),
        ("COPY absent /", "Line 4 (COPY absent /): `absent` was not found"),
        (
            "COPY --chown=nobody-here Dockerfile /",
            "Line 4 (COPY --chown=nobody-here Dockerfile /): there is no user",
        ),
        (
            "RUN --mount=type=secret,id=a true",
            "Line 4 (RUN --mount=type=secret,id=a true): berm does not support `--mount`",
        ),
        ("FROM scratch", "neither bash nor /bin/sh"),
    ] {
        project.write("Dockerfile", format!("FROM default\nRUN echo new >/version\n\n{step}\n"));
        let printed = project.fail(&berm, "app");
        assert!(printed.contains(expected), "{printed}");
    }
    assert_eq!(run_in(&berm, "app", "cat /version"), "old");

    // Output past the log's limit is dropped, but the end still reaches the error.
    let dockerfile = "FROM default\nRUN head -c 17M /dev/zero | tr '\\0' x; echo; echo the end; false";
    let build = build_with(&berm, json!({ "name": "app", "dockerfile": dockerfile }));
    assert!(text(&build["error"]["detail"]).ends_with("the end\n"));
    assert!(
        log_of(&berm, &format!("/v1/builds/{}", text(&build["id"])))
            .ends_with("Further output is left out.\n")
    );
}

#[test]
fn the_log_is_live_and_a_build_outlives_its_client_until_it_is_cancelled() {
    let berm = setup().start();
    let project = Project::new("FROM default\nRUN echo begun; sleep 1000\n");
    let mut client = project.command(&berm, "app").stderr(Stdio::piped()).spawn().unwrap();
    assert!(BufReader::new(client.stderr.take().unwrap()).lines().any(|line| line.unwrap() == "begun"));
    client.kill().unwrap();
    client.wait().unwrap();

    let build = &berm.get("/v1/builds").data(200)[0];
    assert_eq!(build["status"], "running");
    output_of(&mut berm.cli(&["image", "cancel", text(&build["id"])]));
    assert_eq!(berm.get(&format!("/v1/builds/{}", text(&build["id"]))).data(200)["status"], "cancelled");
    wait_until("the build's sandbox to end", || berm.guests(1).is_empty());
    berm.get("/v1/images/app").error(404, "not_found");
}

#[test]
fn another_api_takes_a_build_over_and_a_lost_worker_fails_it_but_no_step_runs_twice() {
    let mut berm = setup().expecting(&["was lost", "restarted"]).start();
    let project = Project::new("FROM default\nRUN echo first\nRUN echo second; sleep 15\nRUN echo third\n");
    let build =
        format!("/v1/builds/{}", output_of(project.command(&berm, "app").args(["--detach", "--no-cache"])));
    wait_until("the second step", || log_of(&berm, &build).contains("\nsecond\n"));
    berm.end("api", Signal::KILL);
    let second = berm.start_api("second");
    assert_eq!(second.ended(&build)["status"], "succeeded");
    let log = log_of(&second, &build);
    let printed: Vec<_> = log.lines().filter(|line| ["first", "second", "third"].contains(line)).collect();
    assert_eq!(printed, ["first", "second", "third"], "{log}");

    project.write("Dockerfile", "FROM default\nRUN echo only; sleep 1000\n");
    let build = project.detach(&second, "app");
    wait_until("the step", || log_of(&second, &build).contains("\nonly\n"));
    berm.kill_worker(1);
    berm.start_worker(1);
    let error = &second.ended(&build)["error"];
    assert_eq!(error["code"], "interrupted");
    assert!(text(&error["message"]).starts_with("Line 2"), "{error}");
}

#[test]
fn a_build_goes_on_when_its_clients_terminal_hangs_up() {
    let berm = setup().start();
    let project = Project::new("FROM default\nRUN sleep 3\n");
    let mut client = project.command(&berm, "app").stderr(std::process::Stdio::null()).spawn().unwrap();
    let builds = || berm.get("/v1/builds").data(200);
    wait_until("the build", || builds()[0]["status"] == "running");
    berm_harness::Pid::of(client.id()).unwrap().signal(Signal::HUP);
    client.wait().unwrap();
    assert_eq!(berm.ended(&format!("/v1/builds/{}", text(&builds()[0]["id"])))["status"], "succeeded");
}

#[test]
fn a_build_ends_at_its_time_limit() {
    let berm = setup().set("BUILD_SECONDS", 8).start();
    let error =
        &build_with(&berm, json!({ "name": "app", "dockerfile": "FROM default\nRUN sleep 1000" }))["error"];
    assert!(text(&error["message"]).ends_with("the build took over 8 s."), "{error}");
}
