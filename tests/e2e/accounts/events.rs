//! The list and the stream of an account's events.

use std::io::{BufRead, BufReader};

use berm_harness::{Client, Setup, column, text, wait_until};
use serde_json::{Value, json};

use crate::cli::User;

/// The events of a stream, as they come.
fn follow(client: &Client, last_id: &str) -> impl Iterator<Item = Value> + use<> {
    let request = client.request("GET", "/v1/events").header("Accept", "text/event-stream");
    let lines = BufReader::new(request.header("Last-Event-ID", last_id).stream()).lines();
    lines.filter_map(|line| Some(line.unwrap().strip_prefix("data: ")?.parse().unwrap()))
}

#[test]
fn the_stream_has_each_event_of_its_scope_once_and_resumes_after_any_of_them() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let from_now = follow(&berm, "");
    berm.stranger().app();
    let environment = berm.environment();
    let run = environment.run("exit 3");
    environment.request("DELETE", "").send().expect(200);

    let mut listed = berm.get("/v1/events").data(200).as_array().unwrap().clone();
    listed.reverse();
    let types = column(&json!(listed), "type");
    assert_eq!(
        types[..4],
        ["app.created", "environment.created", "environment.starting", "environment.running"]
    );
    assert_eq!(types.last().unwrap(), "environment.deleted");
    let finished = listed.iter().find(|event| event["type"] == "run.finished").unwrap();
    assert_eq!(finished["resourceId"], environment.id);
    assert_eq!(
        finished["data"],
        json!({ "runId": run["id"], "jobId": run["jobId"], "status": "completed", "exitCode": 3 })
    );

    assert_eq!(from_now.take(listed.len() - 1).collect::<Vec<_>>(), listed[1..]);
    assert_eq!(follow(&berm, "0").take(listed.len()).collect::<Vec<_>>(), listed);
    assert_eq!(follow(&berm, text(&listed[2]["id"])).next().as_ref(), listed.get(3));
    let first = User::new(&berm).sh("head -1 <(timeout 20 berm events --follow --after 0 2>/dev/null)");
    assert_eq!(first.parse::<Value>().unwrap(), listed[0]);

    let scoped = berm.post("/v1/tokens", json!({ "name": "x", "appId": app.id })).send().data(201);
    let scoped = berm.with_token(text(&scoped["token"]));
    assert_eq!(scoped.get("/v1/events").data(200), json!(listed[..1]));
    let resuming = scoped.request("GET", "/v1/events").header("Accept", "text/event-stream");
    resuming.header("Last-Event-ID", text(&listed[2]["id"])).send().error(404, "not_found");
}

#[test]
fn an_event_that_commits_after_a_later_one_is_not_skipped() {
    let berm = Setup::containers().workers(0).start();
    let events = follow(&berm, "0");
    // The event of an App commits only once an Environment's later event has, and the stream has had time to see that.
    berm.database.sql(
        "CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            FOR tries IN 1..100 LOOP
                EXIT WHEN EXISTS (SELECT FROM environments);
                PERFORM pg_sleep(0.1);
            END LOOP;
            PERFORM pg_sleep(1);
            RETURN NEW;
        END $$;
        CREATE TRIGGER linger BEFORE INSERT ON apps FOR EACH ROW EXECUTE FUNCTION linger()",
    );
    let environment = std::thread::scope(|scope| {
        scope.spawn(|| berm.app());
        wait_until("the App's event", || {
            !berm.database.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'").is_empty()
        });
        berm.environment()
    });
    assert_eq!(column(&events.take(2).collect(), "type"), ["app.created", "environment.created"]);
    environment.request("DELETE", "").send().expect(200);
}
