//! Totals, prices, and what an account without credit can still do.

use berm_harness::{Cluster, Setup, column, text, wait_until};
use serde_json::{Value, json};

use crate::cli::User;

fn await_metering(berm: &Cluster) {
    let due = "SELECT 1 FROM sandboxes WHERE meter_at < now() + '1 min'";
    wait_until("the ledger", || berm.database.sql(due).is_empty());
}

fn number(row: &Value, field: &str) -> f64 {
    row[field].as_f64().unwrap()
}

#[test]
fn totals_follow_the_prices_cover_apps_and_outlive_their_sandboxes() {
    let berm = Setup::containers().start();
    berm.operate("account prices test --running-hour 3600 --cpu-hour 36000 --memory-gib-hour 360000");
    berm.operate("account credit test 1000000");
    let project = berm.post("/v1/projects", json!({ "name": "p" })).send().data(201)["id"].take();
    let resources = json!({ "cpus": 2, "memoryMiB": 512 });
    let environment =
        berm.environment_with(json!({ "name": "x", "projectId": project, "resources": resources }));
    let app = berm.app();
    let other = berm.stranger();
    let others_app = other.app();
    environment.sh("sleep 1");
    app.sh("sleep 1");
    others_app.sh("true");
    environment.request("DELETE", "").send().expect(200);
    app.stop();
    others_app.stop();
    await_metering(&berm);

    let by_kind = berm.get("/v1/usage?groupBy=kind").data(200);
    assert_eq!(column(&by_kind, "group"), ["app", "environment"]);
    let (of_app, of_environment) = (&by_kind[0], &by_kind[1]);
    assert!(number(of_app, "runningSeconds") > 1.0 && number(of_app, "cost") == 0.0, "{of_app}");
    let seconds = number(of_environment, "runningSeconds");
    assert!(seconds > 1.0);
    // Each second costs 1, plus 10 for each of two CPUs, plus 100 for each of half a GiB.
    for (field, factor) in [("cpuSeconds", 2.0), ("memoryGiBSeconds", 0.5), ("cost", 71.0)] {
        assert!((number(of_environment, field) - factor * seconds).abs() < 1e-3, "{field}: {of_environment}");
    }
    let balance = number(&berm.get("/v1/balance").data(200), "balance");
    assert!((1e6 - balance - number(&berm.get("/v1/usage").data(200)[0], "cost")).abs() < 1e-3);

    let scoped = berm.post("/v1/tokens", json!({ "name": "x", "projectId": project })).send().data(201);
    let of_project = berm.with_token(text(&scoped["token"])).get("/v1/usage?groupBy=project").data(200);
    assert_eq!(column(&of_project, "group"), [text(&project)]);
    assert_eq!(of_project[0]["cost"], of_environment["cost"]);
    assert_eq!(berm.get("/v1/usage?to=2020-01-01").data(200), json!([]));
    other.get("/v1/usage?allAccounts=true").error(404, "not_found");
    let first_page = berm.get("/v1/usage?allAccounts=true&limit=1").expect(200);
    let second_page =
        berm.get(&format!("/v1/usage?allAccounts=true&cursor={}", text(&first_page["nextCursor"]))).data(200);
    assert_ne!(column(&second_page, "accountId"), column(&first_page["data"], "accountId"));
    assert_eq!(User::new(&berm).sh("berm usage --all-accounts | wc -l"), "3");

    berm.operate("account prices test --running-hour 3600 --apps");
    app.sh("sleep 1");
    app.stop();
    await_metering(&berm);
    assert!(number(&berm.get("/v1/usage?groupBy=kind").data(200)[0], "cost") > 1.0);
}

#[test]
fn without_credit_no_route_starts_metered_work_but_reads_and_production_go_on() {
    let mut berm = Setup::containers().set("ENV_IDLE_SECONDS", 2).start();
    let app = berm.app();
    app.install_mirror("1");
    app.deploy().send().expect(200);
    let environment = berm.environment();
    environment.sh("touch file");
    environment.spawn(json!({ "command": "sleep 1000", "restart": true }));
    let visitor = environment.visitor(8000);
    environment.stop();
    berm.operate("account prices test --running-hour 1");

    for refused in [
        environment.post("/start", json!({})),
        environment.post("/processes", json!({ "command": "true" })),
        environment.request("PUT", "/files/new"),
    ] {
        refused.send().error(402, "platform_balance_insufficient");
    }
    assert_eq!(environment.terminal("").err(), Some(402));
    assert_eq!(visitor.get("/").status, 402);
    assert_eq!(app.sh("echo free"), "free");

    // The read starts the service too, which must not then keep the Environment awake for nothing.
    environment.get("/files/file").expect(200);
    environment.await_state("paused");
    assert!(environment.events().contains(&"paused:no_credit".into()));

    assert!(
        berm_harness::refusal_of(&mut berm.berm(&["account", "prices", "test", "--apps"]))
            .contains("all prices")
    );
    berm.operate("account prices test --running-hour 1 --apps");
    app.command("true").send().error(402, "platform_balance_insufficient");
    berm.post("/api/apps", json!({ "name": "x" })).send().error(402, "platform_balance_insufficient");
    berm.stop_worker(1);
    berm.start_worker(1);
    assert_eq!(app.production().get("/").status, 200);
}
