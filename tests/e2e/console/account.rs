//! The pages about the whole account, and about the fleet.

use berm_harness::{Setup, text};
use serde_json::json;

use super::{Console, DIALOG, ENTER, HOSTILE};

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn tokens_webhooks_limits_and_the_audit_log_have_their_screens() {
    let berm = Setup::containers().set("EGRESS_ALLOW_PRIVATE", "127.0.0.1").start();
    berm.operate("account limits test --sandboxes 5");
    let receiver = berm_harness::free_address();
    let console = Console::sign_in(&berm);
    console.visit("account/webhooks");
    console.choose("", "New webhook");
    console.submit(&[("url", &format!("http://{receiver}/")), ("types", "environment.created")]);
    console.await_text("dialog", &["Copy it now"]);
    console.choose(DIALOG, "Close");
    console.review("webhooks");
    berm.environment();
    console.focus("//table//a");
    console.press(&[ENTER]);
    console.await_text("table", &["environment.created", "pending"]);
    console.review("deliveries");

    console.choose("", "Tokens");
    console.choose("", "New token");
    console.submit(&[("name", HOSTILE), ("days", "7")]);
    console.await_text("dialog", &["Copy it now"]);
    let holder = berm.with_token(text(&console.evaluate("document.querySelector('.secret').value")));
    console.choose(DIALOG, "Close");
    holder.environment();
    let project = berm.post("/v1/projects", json!({ "name": "Research" })).send().data(201);
    berm.post("/v1/tokens", json!({ "name": "confined", "projectId": project["id"] })).send().data(201);
    console.await_text("table", &[HOSTILE, "the Project Research"]);
    console.review("tokens");
    console.choose("//tr[contains(., 'onerror')]", "Revoke");
    console.answer(&[]);
    holder.get("/api/me").error(401, "unauthenticated");

    console.choose("", "Audit");
    console.await_text("table", &["DELETE /v1/tokens", HOSTILE]);
    console.review("audit");
    console.choose("", "Usage");
    console.await_text(".facts", &["2 of 5"]);
    console.review("usage");
}

/// Copies the only Environment 10,000 times, as `bulk-N` with the label `number=nN`.
const MANY_ENVIRONMENTS: &str = "
    INSERT INTO sandboxes (id, account_id, owner_id, profile, isolation, image_name, image_digest, cpus, memory_mib, disk_mib)
        SELECT 'sbx_' || lpad(n::text, 24, '0'), account_id, 'env_' || lpad(n::text, 24, '0'), profile, isolation, image_name,
            image_digest, cpus, memory_mib, disk_mib
        FROM sandboxes, generate_series(1, 10000) n;
    INSERT INTO environments (id, account_id, sandbox_id, name, labels, network_policy)
        SELECT 'env_' || lpad(n::text, 24, '0'), account_id, 'sbx_' || lpad(n::text, 24, '0'), 'bulk-' || n,
            jsonb_build_object('number', 'n' || n), network_policy
        FROM environments, generate_series(1, 10000) n;
    ANALYZE";

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_list_of_10000_draws_one_page_and_is_searched_by_name_and_label() {
    let berm = Setup::containers().start();
    berm.environment_with(json!({ "name": "100% Oldest" })).sh("true");
    berm.database.sql(MANY_ENVIRONMENTS);
    let console = Console::sign_in(&berm);
    console.await_text("table", &["bulk-10000"]);
    assert_eq!(console.evaluate("document.querySelectorAll('tbody tr').length"), 50);
    console.choose("", "Next");
    console.await_text("tbody tr", &["bulk-9950"]);
    for (search, found) in [("0% old", "100% Oldest"), ("NUMBER=n4321", "bulk-4321")] {
        console.search(search);
        console.await_text("tbody tr:only-child", &[found]);
    }
}

#[test]
fn an_operator_sees_the_queue_and_drains_and_others_only_their_own() {
    let berm = Setup::containers().start();
    berm.app().sh("true");
    let console = Console::sign_in(&berm);
    console.choose("//nav", "Workers");
    console.await_text("table", &[&berm.worker_id(1), "ready", "2 GiB of"]);
    console.choose("", "Drain");
    console.answer(&[]);
    console.await_text("table", &["drained"]);
    let waiting = berm.app().command("true").queue();
    console.await_text(".chart", &["Waiting for a worker: 1"]);
    console.review("workers");
    console.choose("", "Undrain");
    assert_eq!(berm.job_ended(&waiting)["status"], "succeeded");

    console.choose("//nav", "API");
    console.await_text(".reference", &["/v1/workers"]);
    let document = berm.get("/openapi.json").body;
    let paths = document["paths"].as_object().unwrap();
    let routes: usize = paths.values().map(|methods| methods.as_object().unwrap().len()).sum();
    assert_eq!(console.evaluate("document.querySelectorAll('.method').length"), routes);
    console.search("/forks");
    console.await_text(".reference summary", &["/forks"]);
    console.focus("//summary");
    console.press(&[ENTER]);
    console.await_text(".reference", &["snapshotId"]);
    console.review("reference");

    console.choose("", "Sign out");
    console.type_into("//input[@name='token']", "wrong\n");
    console.await_text(".problem", &["token"]);
    console.screenshot("sign-in");
    assert_eq!(console.accessibility_faults(), json!([]));
    console.paste(&format!(" {} ", berm.stranger().token));
    console.press(&[ENTER]);
    console.choose("//nav", "Apps");
    console.await_text("main", &["No App yet"]);
    assert!(!text(&console.evaluate("document.querySelector('nav').innerText")).contains("Workers"));
}
