//! Webhooks.

use std::net::{Ipv4Addr, TcpListener};

use berm_harness::{Client, Received, Receiver, Setup, bash, column, text, wait_for, wait_until};
use serde_json::{Value, json};

use crate::cli::User;

fn setup() -> Setup {
    Setup::containers().set("EGRESS_ALLOW_PRIVATE", "127.0.0.1").set("WEBHOOK_RETRY_SECONDS", 1)
}

fn deliveries(client: &Client, webhook: &Value) -> Value {
    client.get(&format!("/v1/webhooks/{}/deliveries?limit=100", text(&webhook["id"]))).data(200)
}

/// The signature as OpenSSL computes it, by the Standard Webhooks scheme.
fn expected_signature(secret: &str, received: &Received) -> String {
    let folder = tempfile::tempdir().unwrap();
    let signed = format!(
        "{}.{}.{}",
        received.headers["webhook-id"], received.headers["webhook-timestamp"], received.body
    );
    std::fs::write(folder.path().join("signed"), signed).unwrap();
    let key = format!(
        "$(echo {} | base64 -d | od -An -vtx1 | tr -d ' \\n')",
        secret.strip_prefix("whsec_").unwrap()
    );
    format!(
        "v1,{}",
        bash(
            &folder,
            &format!("openssl dgst -sha256 -mac HMAC -macopt hexkey:{key} -binary signed | base64")
        )
    )
}

#[test]
fn an_event_is_signed_and_sent_again_until_it_is_taken_and_each_attempt_is_logged() {
    let mut berm = setup().start();
    let receiver = Receiver::start(Ipv4Addr::LOCALHOST);
    // A redirect counts as a failure, and is not followed.
    receiver.answer_with(307);
    let create =
        format!("berm webhook create {} --event run.finished --event 'build.*' --json", receiver.url());
    let webhook: Value = User::new(&berm).sh(&create).parse().unwrap();
    let secret = text(&webhook["secret"]);
    assert_eq!(berm.get("/v1/webhooks").data(200)[0].get("secret"), None);
    berm.require_nowhere_in_rows(secret.strip_prefix("whsec_").unwrap());

    berm.stranger().environment().sh("true");
    let run = berm.environment().run("true");
    wait_until("two attempts", || deliveries(&berm, &webhook)[0]["attempts"].get(1).is_some());
    berm.restart_roles();
    receiver.answer_with(204);
    let delivery = wait_for("the delivery", || {
        Some(deliveries(&berm, &webhook)[0].take()).filter(|it| it["status"] == "delivered")
    });
    assert_eq!(
        (&delivery["attempts"][0]["httpStatus"], &delivery["attempts"][1]["httpStatus"]),
        (&json!(204), &json!(307))
    );
    for received in receiver.received() {
        assert_eq!(received.event()["data"]["runId"], run["id"]);
        assert_eq!(received.headers["webhook-id"], delivery["eventId"]);
        assert_eq!(received.headers["webhook-signature"], expected_signature(secret, &received));
    }

    // After three days, the next failure is the last.
    receiver.answer_with(500);
    berm.post("/v1/builds", json!({ "name": "x", "dockerfile": "FROM default" })).send().data(201);
    wait_until("the build's event", || deliveries(&berm, &webhook)[0]["eventType"] == "build.finished");
    berm.database.sql("UPDATE webhook_deliveries SET created_at = now() - interval '3 days'");
    wait_until("the delivery to be given up", || deliveries(&berm, &webhook)[0]["status"] == "failed");
    let user = User::new(&berm);
    let id = text(&webhook["id"]);
    assert_eq!(
        user.sh(&format!("berm webhook deliveries {id} | awk 'NR == 2 {{print $3, $4}}'")),
        "failed 500"
    );
    assert_eq!(user.sh(&format!("berm webhook delete {id}; berm webhook list --json")), "[]");
}

#[test]
fn a_receiver_that_never_answers_delays_no_other_and_a_private_address_is_never_reached() {
    let mut berm = setup().workers(0).start();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let receiver = Receiver::start(Ipv4Addr::LOCALHOST);
    let create = |body: Value| berm.post("/v1/webhooks", body).send();
    let dead = create(json!({ "url": format!("http://{}/", silent.local_addr().unwrap()) })).data(201);
    let live = create(json!({ "url": receiver.url() })).data(201);
    for (body, cause) in [
        (json!({ "url": "http://127.0.0.2/" }), "not public"),
        (json!({ "url": "ftp://127.0.0.1/" }), "`url`"),
        (json!({ "url": receiver.url(), "eventTypes": ["run.ended"] }), "`run.ended`"),
    ] {
        assert!(create(body).error(400, "invalid_request").contains(cause));
    }

    // Sent one after another, the dead receiver's 60 deliveries would take a quarter of an hour.
    for _ in 0..60 {
        berm.app();
    }
    wait_until("the live receiver's events", || {
        column(&deliveries(&berm, &live), "status") == ["delivered"; 60]
    });
    assert_eq!(column(&deliveries(&berm, &dead), "status"), ["pending"; 60]);

    berm.request("DELETE", &format!("/v1/webhooks/{}", text(&dead["id"]))).send().expect(200);
    berm.set("EGRESS_ALLOW_PRIVATE", "10.0.0.0/8");
    berm.restart_roles();
    berm.app();
    let error = wait_for("an attempt", || {
        deliveries(&berm, &live)[0]["attempts"][0]["error"].as_str().map(String::from)
    });
    assert!(error.contains("not public"), "{error}");
    assert_eq!(receiver.received().len(), 60);
}
