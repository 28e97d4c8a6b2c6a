//! Tokens that expire, and the audit log.

use berm_harness::{Setup, column, encode, text, wait_until};
use serde_json::json;

use crate::cli::User;

#[test]
fn a_token_shows_its_maker_and_last_use_and_ends_with_all_it_has_made_when_it_expires() {
    let berm = Setup::containers().start();
    let created = berm.post("/v1/tokens", json!({ "name": "ci", "expiresInSeconds": 3600 })).send().data(201);
    assert_eq!(created["createdBy"], berm.get("/api/me").expect(200)["token_id"]);
    assert!(created["lastUsedAt"].is_null() && text(&created["expiresAt"]) > text(&created["createdAt"]));
    let ci = berm.with_token(text(&created["token"]));
    for body in [json!({ "name": "x" }), json!({ "name": "x", "expiresInSeconds": 7200 })] {
        assert_eq!(ci.post("/v1/tokens", body).send().data(201)["expiresAt"], created["expiresAt"]);
    }
    assert!(berm.get(&format!("/v1/tokens/{}", text(&created["id"]))).data(200)["lastUsedAt"].is_string());
    berm.post("/v1/tokens", json!({ "name": "x", "expiresInSeconds": 0 }))
        .send()
        .error(400, "invalid_request");

    let sandbox = ci.e2b_sandbox(json!({}));
    let name = sandbox.environment().read()["name"].take();
    let audited = berm_harness::output_of(&mut berm.cli(&["audit", "--resource", text(&name)]));
    assert!(audited.contains("sandboxes"), "{audited}");
    berm.get("/v1/audit?from=2030-01-02&to=2030-01-01").error(400, "invalid_request");
    let listed = berm.operate("token list");
    assert!(listed.contains(&format!("\tci\t{}", &text(&created["expiresAt"])[..19])), "{listed}");

    let mut terminal = sandbox.environment().terminal("").unwrap();
    berm.database.sql("UPDATE tokens SET expires_at = now() WHERE name = 'ci'");
    assert!(ci.get("/api/me").error(401, "unauthenticated").contains("expired"));
    assert_eq!(sandbox.read("/etc/passwd").status, 401);
    assert_eq!(terminal.finish().1, "token_revoked");

    let brief = berm.with_token(&berm.operate("token create --account test --expires-in-seconds 1"));
    wait_until("the token to expire", || brief.get("/api/me").status == 401);
}

#[test]
fn each_mutation_and_terminal_is_listed_once_by_time_token_and_resource() {
    let berm = Setup::containers().start();
    let agents = berm.post("/v1/tokens", json!({ "name": "agent" })).send().data(201);
    let agent = berm.with_token(text(&agents["token"]));
    let environment = agent.environment();
    let submit =
        || environment.post("/runs", json!({ "command": "echo not-in-the-log" })).key("k").send().data(202);
    let run = environment.settled(&submit());
    submit();
    environment.post("/runs", json!({})).fresh_key().send().expect(400);
    let child = environment.fork();
    environment.terminal("command=true").unwrap().finish();
    let process = environment.spawn(json!({ "command": "cat", "stdin": true }));
    process.write("a", "").expect(200);
    process.write("b", "").expect(200);
    process.signal("KILL").expect(200);
    environment.request("DELETE", "").send().expect(200);

    let list = |query: &str| berm.get(&format!("/v1/audit?{query}")).data(200);
    let entries = list(&format!("resourceId={}", environment.id));
    let actions = column(&entries, "action").into_iter().rev();
    let actions: Vec<_> =
        actions.map(|action| action.replace(&environment.path, "^").replace(&process.id, "P")).collect();
    assert_eq!(
        actions.join(", "),
        "POST /v1/environments, POST ^/runs, POST ^/forks, GET ^/terminal, POST ^/processes, \
         POST ^/processes/P/input, POST ^/processes/P/signal, DELETE ^"
    );
    assert_eq!(list(&format!("tokenId={}", text(&agents["id"]))), entries);
    assert_eq!(column(&list(&format!("resourceId={}", child.id)), "tokenName"), ["agent"]);
    let of_run = list(&format!("resourceId={}", text(&run["id"])));
    assert_eq!(of_run[0]["jobId"], run["jobId"]);
    let time = encode(text(&of_run[0]["createdAt"]));
    assert_eq!(column(&list(&format!("from={time}")), "action").len(), 7);
    assert_eq!(
        column(&list(&format!("from=2020-01-01&to={time}")), "action").last().unwrap(),
        "berm token create"
    );
    berm.get("/v1/audit?from=yesterday").error(400, "invalid_request");
    assert!(!list("").to_string().contains("not-in-the-log"));

    let sandbox = berm.e2b_sandbox(json!({}));
    sandbox.sh("true");
    let id = sandbox.environment().id;
    sandbox.control("DELETE", "").send().expect(204);
    let table = User::new(&berm).sh(&format!("berm audit --resource {id}"));
    assert!(table.contains("POST /process.Process/Start") && table.contains("DELETE /sandboxes/"), "{table}");
    assert_eq!(column(&berm.stranger().get("/v1/audit").data(200), "action"), ["berm token create"]);
}
