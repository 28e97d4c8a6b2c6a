//! Who can reach a sandbox.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use berm_harness::{E2bSandbox, Reply, Visitor, encode, text, wait_until};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{serve_headers, setup, start};

fn signed_download(path: &str, access_token: &str) -> String {
    let signature = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(format!("{path}:read::{access_token}")));
    format!("/files?path={path}&signature=v1_{}", encode(&signature))
}

fn body_of(reply: &Reply) -> String {
    String::from_utf8_lossy(&reply.bytes).to_lowercase()
}

#[test]
fn another_accounts_sandbox_is_not_found_by_any_route_header_host_name_or_signature() {
    let berm = setup().start();
    let mine = berm.e2b_sandbox(json!({ "network": { "allowPublicTraffic": false } }));
    mine.sh("echo mine >secret");
    serve_headers(&mine, 8000);
    let snapshot = mine.control("POST", "/snapshots").json(&json!({ "name": "mine" })).send().expect(201);
    let stranger = berm.stranger();
    let theirs = stranger.e2b_sandbox(json!({ "network": { "allowPublicTraffic": false } }));
    let pretender = E2bSandbox { id: mine.id.clone(), ..theirs.clone() };
    let of_nothing = E2bSandbox { id: "0".repeat(32), ..theirs.clone() };

    for (method, rest, body) in [
        ("GET", "", json!({})),
        ("GET", "/metrics", json!({})),
        ("DELETE", "", json!({})),
        ("POST", "/connect", json!({})),
        ("POST", "/pause", json!({})),
        ("POST", "/timeout", json!({ "timeout": 0 })),
        ("POST", "/fork", json!({})),
        ("POST", "/snapshots", json!({})),
        ("PUT", "/network", json!({})),
        ("PUT", "/paused-retention", json!({})),
    ] {
        assert_eq!(pretender.control(method, rest).json(&body).send().expect(404)["code"], 404, "{rest}");
    }
    assert_eq!(stranger.e2b("GET", "/v2/sandboxes").send().expect(200).as_array().unwrap().len(), 1);
    assert_eq!(stranger.e2b("GET", "/snapshots").send().expect(200), json!([]));
    for template in [text(&snapshot["snapshotID"]), "mine"] {
        stranger.e2b("POST", "/v2/sandboxes").json(&json!({ "templateID": template })).send().expect(404);
        stranger.e2b("DELETE", &format!("/templates/{template}")).send().expect(404);
    }

    // To the agent's routes, my sandbox looks like one that does not exist.
    assert_eq!(pretender.read("secret").expect(502), of_nothing.read("secret").expect(502));
    assert_eq!(
        pretender.start("cat secret").collect::<Vec<_>>(),
        of_nothing.start("true").collect::<Vec<_>>()
    );
    let by_host = |sandbox: &E2bSandbox| {
        mine.visit(49983, "/files?path=secret").header("X-Access-Token", &sandbox.access_token)
    };
    by_host(&theirs).header("E2b-Sandbox-Id", &theirs.id).send().expect(502);
    assert_eq!(by_host(&mine).send().bytes, b"mine\n");
    mine.visit(49983, "/files?path=secret").send().expect(401);
    mine.visit(49983, "/v1/environments")
        .header("Authorization", &format!("Bearer {}", berm.token))
        .send()
        .expect(404);

    // A signature leads only to the sandbox whose token made it.
    let anyone = berm.with_token("");
    let their_url = signed_download("secret", &theirs.access_token);
    anyone.get(&their_url).expect(404);
    anyone.request("GET", &their_url).header("E2b-Sandbox-Id", &mine.id).send().expect(401);
    mine.visit(49983, &their_url).send().expect(401);
    let download = anyone.get(&signed_download("secret", &mine.access_token));
    assert_eq!((&*download.bytes, download.header("content-security-policy")), (&b"mine\n"[..], "sandbox"));

    let with_token = |token: &str| mine.visit(8000, "/").header("E2B-Traffic-Access-Token", token).send();
    with_token(text(&theirs.created["trafficAccessToken"])).expect(403);
    pretender.agent("GET", "/").header("E2b-Sandbox-Port", "8000").send().expect(403);
    let own_token = text(&mine.created["trafficAccessToken"]);
    let admitted = with_token(own_token);
    assert!(admitted.status == 200 && !body_of(&admitted).contains("access-token"));
    // The traffic token opens ports, and nothing else.
    E2bSandbox { access_token: own_token.into(), ..mine.clone() }.read("secret").expect(502);
}

#[test]
fn ports_are_public_except_the_interpreters_and_those_of_other_environments() {
    let berm = setup().start();
    let sandbox = berm.e2b_sandbox(json!({ "network": { "maskRequestHost": "inner:${PORT}" } }));
    serve_headers(&sandbox, 8000);
    serve_headers(&sandbox, 49999);
    assert!(body_of(&sandbox.visit(8000, "/").send()).contains("\nhost: inner:8000\r"));
    sandbox.visit(49999, "/").send().expect(403);
    let by_headers = sandbox.agent("GET", "/v1/jobs").header("E2b-Sandbox-Port", "49999").send();
    assert!(body_of(&by_headers).starts_with("get /v1/jobs "));
    assert_eq!(by_headers.header("cache-control"), "no-store");

    // A fork through `/v1` is an ordinary Environment, which E2B's routes do not know.
    let fork = sandbox.environment().fork();
    let (visitor, _) = Visitor::at(&berm, &fork.link(8000));
    assert_eq!(visitor.get("/").status, 401);
    let unknown = E2bSandbox { id: visitor.host[5..37].into(), ..sandbox.clone() };
    unknown.agent("GET", "/").header("E2b-Sandbox-Port", "8000").send().expect(502);
    unknown.control("GET", "").send().expect(404);
}

#[test]
fn an_operator_can_turn_public_ports_off_for_existing_sandboxes_too() {
    let (mut berm, sandbox) = start();
    serve_headers(&sandbox, 8000);
    berm.set("E2B_PUBLIC_PORTS", false);
    let strict = E2bSandbox { client: berm.start_api("strict"), ..sandbox };
    strict.visit(8000, "/").send().expect(403);
    let connected = strict.control("POST", "/connect").send().expect(200);
    strict
        .visit(8000, "/")
        .header("E2B-Traffic-Access-Token", text(&connected["trafficAccessToken"]))
        .send()
        .expect(200);
    assert_eq!(strict.environment().visitor(8000).get("/").status, 200);

    let public = json!({ "network": { "allowPublicTraffic": true } });
    strict.client.e2b("POST", "/v2/sandboxes").json(&public).send().expect(400);
}

#[test]
fn a_sandboxs_tokens_end_with_the_api_token_and_a_projects_token_sees_only_its_project() {
    let (berm, outside) = start();
    let project = berm.post("/v1/projects", json!({ "name": "team" })).send().data(201);
    let token =
        berm.post("/v1/tokens", json!({ "name": "team", "projectId": project["id"] })).send().data(201);
    let member = berm.with_token(text(&token["token"]));
    E2bSandbox { client: member.clone(), ..outside }.control("GET", "").send().expect(404);

    let sandbox = member.e2b_sandbox(json!({}));
    assert_eq!(sandbox.environment().read()["projectId"], project["id"]);
    let mut running = sandbox.start("sleep 1000");
    running.next();
    berm.request("DELETE", &format!("/v1/tokens/{}", text(&token["id"]))).send().expect(200);
    assert_eq!(running.next(), None);
    sandbox.read(".bashrc").expect(401);
    berm.with_token("").get(&signed_download(".bashrc", &sandbox.access_token)).expect(401);

    let for_owner = E2bSandbox { client: berm.with_token(&berm.token), ..sandbox };
    let reconnected = E2bSandbox::of(&berm, for_owner.control("POST", "/connect").send().expect(200));
    wait_until("the command to be listed", || reconnected.sh("pgrep -cx sleep") == "1");
}

#[test]
fn variables_and_header_rules_are_sealed_and_no_app_gains_sudo() {
    let berm = setup().start();
    let rules =
        json!({ "api.example.com": [{ "transform": { "headers": { "Authorization": "key-of-a-rule" } } }] });
    let sandbox =
        berm.e2b_sandbox(json!({ "envVars": { "KEY": "key-of-a-sandbox" }, "network": { "rules": rules } }));
    assert_eq!(sandbox.sh("echo ${#KEY}"), "16");
    sandbox.control("POST", "/snapshots").send().expect(201);
    assert!(!sandbox.control("GET", "").send().expect(200).to_string().contains("key-of-a"));
    berm.require_nowhere("key-of-a");

    let attempt = berm.app().command("sudo -n id -u || id user").send().expect(200);
    assert_ne!(attempt["exit_code"], 0, "{attempt}");
}
