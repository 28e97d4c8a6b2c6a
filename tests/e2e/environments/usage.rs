//! The ledger, prices and credit.

use berm_harness::{Environment, wait_until};
use serde_json::json;

use super::start;

/// The sum of a field over all hours of the ledger.
fn total(environment: &Environment, field: &str) -> f64 {
    let hours = environment.get("/usage").data(200);
    hours.as_array().unwrap().iter().map(|hour| hour[field].as_f64().unwrap()).sum()
}

#[test]
fn the_ledger_counts_running_time_and_stored_bytes_and_an_account_is_unmetered() {
    let (berm, environment) = start();
    environment.sh("head -c 8M /dev/urandom >data; sleep 2");
    environment.await_state("paused");
    // Once the running time is in the ledger, the next metering is more than a minute away.
    wait_until("the entry", || {
        berm.database.sql("SELECT 1 FROM sandboxes WHERE meter_at > now() + '1 min'").len() == 1
    });
    let seconds = total(&environment, "runningSeconds");
    let events = environment.get("/events").data(200);
    let event_time = |index: usize| {
        berm_harness::text(&events[index]["createdAt"]).parse::<chrono::DateTime<chrono::Utc>>().unwrap()
    };
    // The two newest events are the pause and the start of running.
    let seconds_between_events = (event_time(0) - event_time(1)).as_seconds_f64();
    assert!((seconds - seconds_between_events).abs() < 0.5, "{seconds}");
    assert!(seconds > 2.0, "{seconds}");
    let stored_bytes = environment.get("/usage").data(200)[0]["storedBytes"].as_u64().unwrap();
    assert!(stored_bytes > 8 << 20);
    assert_eq!(total(&environment, "cost"), 0.0);
    assert_eq!(
        berm.get("/v1/balance").data(200),
        json!({ "metered": false, "balance": 0.0, "pricePerRunningHour": null, "pricePerGiBMonth": null,
            "pricePerCpuHour": null, "pricePerMemoryGiBHour": null, "appsMetered": false })
    );
}

#[test]
fn at_zero_credit_new_work_is_402_and_replays_reads_and_deletes_still_work() {
    let (berm, environment) = start();
    berm.operate("account credit test 1");
    berm.operate("account prices test --running-hour 3600 --gib-month 0.02");
    let submit = || environment.post("/runs", json!({ "command": "sleep 2" })).key("paid").send();
    environment.settled(&submit().data(202));
    environment.stop();
    wait_until("the charge", || {
        berm.database.sql("SELECT 1 FROM sandboxes WHERE meter_at > now() + '1 min'").len() == 1
    });
    let balance = berm.get("/v1/balance").data(200)["balance"].as_f64().unwrap();
    assert!(balance < -1.0, "{balance}");
    let expected_balance = 1.0 - total(&environment, "cost");
    assert!((expected_balance - balance).abs() < 1e-6, "{balance}");

    let request_new_work = || {
        let created = berm.post("/v1/environments", json!({ "name": "x" })).key("a").send();
        let forked = environment.post("/forks", json!({ "name": "x" })).key("b").send();
        let submitted = environment.post("/runs", json!({ "command": "true" })).key("c").send();
        [created, forked, submitted]
    };
    for reply in request_new_work() {
        reply.error(402, "platform_balance_insufficient");
    }
    submit().expect(202);
    environment.get("/files").expect(200);
    berm.operate("account credit test 1000");
    let statuses = request_new_work().map(|reply| reply.status);
    assert_eq!(statuses, [201, 201, 202]);
    berm.operate("account credit test -5000");
    environment.request("DELETE", "").send().expect(200);
}
