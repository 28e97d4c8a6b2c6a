//! Live and stored output.

use std::io::{BufRead, BufReader};

use berm_harness::{Client, Setup, text, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

/// A server-sent event of a Run.
#[derive(Debug, PartialEq)]
struct Event {
    name: String,
    id: String,
    data: Value,
}

/// Streams a Run's events, starting after the event whose id is `after`.
fn follow(client: &Client, run: &Value, after: &str) -> impl Iterator<Item = Event> + use<> {
    let request = client
        .request("GET", &format!("/v1/runs/{}/events", text(&run["id"])))
        .header("Last-Event-ID", after);
    let reader = BufReader::new(request.stream());
    let mut lines = reader.lines().map_while(Result::ok).filter(|line| line.contains(": "));
    std::iter::from_fn(move || {
        let mut field = |name| Some(lines.next()?.strip_prefix(name).unwrap().to_owned());
        let id = field("id: ")?;
        let name = field("event: ")?;
        let data: Value = field("data: ")?.parse().unwrap();
        Some(Event { name, id, data })
    })
}

#[test]
fn output_is_live_and_resumes_through_another_api() {
    let mut berm = Setup::containers().start();
    let doomed = berm.start_api("doomed");
    let environment = berm.environment();
    // The command pauses in the middle of the three bytes of `€`, until the file `go` exists.
    let command =
        r"printf 'one\r\n\xe2\x82'; until [ -e go ]; do sleep 0.05; done; printf '\xac\xff'; exit 4";
    let run = environment.submit(json!({ "command": command }));
    let mut events = follow(&doomed, &run, "");
    let first = Event { name: "output".into(), id: "5".into(), data: json!({ "text": "one\r\n" }) };
    assert_eq!(events.next().unwrap(), first);
    let output = format!("/v1/runs/{}/output", text(&run["id"]));
    wait_until("the first two bytes of €", || berm.get(&output).bytes == b"one\r\n\xe2\x82");
    berm.end("doomed", Signal::KILL);
    assert_eq!(events.next(), None);

    let resumed = follow(&berm, &run, "5");
    environment.request("PUT", "/files/go?immediate=true").send().expect(200);
    let rest: Vec<_> = resumed.collect();
    let last_output = Event { name: "output".into(), id: "9".into(), data: json!({ "text": "€\u{fffd}" }) };
    let end = Event { name: "end".into(), id: "9".into(), data: environment.settled(&run) };
    assert_eq!(rest, [last_output, end]);
    assert_eq!(follow(&berm, &run, "5").collect::<Vec<_>>(), rest);
    assert_eq!(berm.get(&output).bytes, b"one\r\n\xe2\x82\xac\xff");
}

#[test]
fn the_first_64_mebibytes_are_kept_exactly_and_need_no_worker() {
    let mut berm = Setup::containers().start();
    let run = berm.environment().run("seq 10000000");
    berm.stop_worker(1);
    let expected: String = (1..=10_000_000).map(|number| format!("{number}\n")).collect();
    let limit: usize = 64 << 20;
    let stored = berm.get(&format!("/v1/runs/{}/output", text(&run["id"]))).bytes;
    assert!(stored == expected.as_bytes()[..limit]);

    let tail_start = limit - 10;
    let tail: Vec<_> = follow(&berm, &run, &tail_start.to_string()).collect();
    assert_eq!(text(&tail[0].data["text"]), &expected[tail_start..limit]);
    assert_eq!(tail[1].name, "end");
}

#[test]
fn a_stream_ends_with_its_run_when_the_worker_dies() {
    let mut berm = Setup::containers().start();
    let run = berm.environment().submit(json!({ "command": "echo begun; sleep 100" }));
    let mut events = follow(&berm, &run, "");
    events.next().unwrap();
    berm.kill_worker(1);
    berm.start_worker(1);
    assert_eq!(events.last().unwrap().data["status"], "interrupted");
}

#[test]
fn output_outlives_its_worker_and_the_run_says_that_its_end_may_be_missing() {
    let mut berm = Setup::containers().start();
    let environment = berm.environment();
    let command = "for round in 1 2 3; do seq 20000; until [ -e go-$round ]; do sleep 0.05; done; done; echo important; sleep 600";
    let run = environment.submit(json!({ "command": command }));
    let numbers: String = (1..=20_000).map(|number| format!("{number}\n")).collect();
    let expected = numbers.repeat(3) + "important\n";
    let await_saved = |bytes: usize| {
        wait_until("the output to be saved", || {
            berm.database.sql("SELECT output_bytes FROM runs") == [bytes.to_string()]
        });
    };
    for round in 1..=3 {
        await_saved(round * numbers.len());
        environment.request("PUT", &format!("/files/go-{round}?immediate=true")).send().expect(200);
    }
    await_saved(expected.len());
    berm.wipe_worker(1, true);
    berm.start_worker(1);

    let ended = environment.settled(&run);
    assert_eq!(ended["status"], "interrupted");
    assert_eq!(ended["truncated"], true);
    assert_eq!(ended["outputIncomplete"], true);
    for offset in
        [0, 1, numbers.len(), 2 * numbers.len() + 7, expected.len() - 3, expected.len(), expected.len() + 1]
    {
        let output = berm.get(&format!("/v1/runs/{}/output?offset={offset}", text(&run["id"]))).bytes;
        assert!(output == expected.as_bytes().get(offset..).unwrap_or_default(), "{offset}");
    }
}

#[test]
fn a_command_keeps_what_it_had_printed_when_its_guest_dies() {
    let berm = Setup::containers().expecting(&["restarting the sandbox"]).start();
    let app = berm.app();
    let job = app.command("echo important; sleep 0.5; touch printed; sleep 100").queue();
    wait_until("the command to print", || app.get("/files/printed").status == 200);
    berm.guests(1)[0].signal(Signal::KILL);
    let command = berm.job_ended(&job)["result"].take();
    assert_eq!(command["status"], "interrupted");
    assert_eq!(command["output"], "important\n");
    assert_eq!(command["truncated"], false);
}

#[test]
fn each_stream_of_a_run_can_be_read_by_itself_while_it_runs_and_afterwards() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    // Standard error interrupts a secret on standard output.
    let command = "printf ${KEY:0:4}; sleep 0.1; echo warning >&2; sleep 0.1; echo ${KEY:4}
        until [ -e go ]; do sleep 0.05; done; seq 100000 >&2; echo done";
    let secrets = json!({ "KEY": "long-secret" });
    let run =
        environment.submit(json!({ "command": command, "separateStreams": true, "secretEnv": secrets }));
    let read = |query: &str| {
        let reply = berm.get(&format!("/v1/runs/{}/output?{query}", text(&run["id"])));
        reply.expect(200);
        String::from_utf8(reply.bytes).unwrap()
    };
    wait_until("the first line", || read("stream=stdout") == "[secret:KEY]\n");
    assert_eq!(read("stream=stderr&offset=4"), "ing\n");

    environment.request("PUT", "/files/go?immediate=true").json(&json!({ "content": "" })).send().expect(200);
    assert_eq!(read("stream=stdout&follow=true"), "[secret:KEY]\ndone\n");
    let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert_eq!(read("stream=stderr&offset=8"), numbers);
    assert_eq!(read("").len(), "[secret:KEY]\nwarning\ndone\n".len() + numbers.len());
    let events = berm.get(&format!("/v1/runs/{}/events?stream=stdout", text(&run["id"]))).bytes;
    assert!(String::from_utf8(events).unwrap().contains("id: 18\nevent: end"));

    let merged = environment.run("echo shared >&2");
    berm.get(&format!("/v1/runs/{}/output?stream=stderr", text(&merged["id"]))).error(400, "invalid_request");
}
