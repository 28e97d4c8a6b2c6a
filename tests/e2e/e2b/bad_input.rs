//! Each refusal names its cause, in the form that the route's clients parse.

use berm_harness::{frame, text};
use serde_json::{Value, json};

use super::start;

#[track_caller]
fn assert_names(error: &Value, code: Value, cause: &str) {
    assert!(error["code"] == code && text(&error["message"]).contains(cause), "{error} should name {cause}");
}

#[test]
fn settings_that_are_wrong_or_unsupported_are_refused_and_create_nothing() {
    let (berm, sandbox) = start();
    let placeholder = json!({ "a.example": [{ "transform": { "headers": { "A": "${e2b.secrets.x}" } } }] });
    for (body, cause) in [
        (json!({ "timeout": -1 }), "timeout"),
        (json!({ "timeout": 1u64 << 40 }), "cannot be greater than"),
        (json!({ "somethingNew": true }), "somethingNew"),
        (json!({ "autoResume": { "enabled": true } }), "autoPause"),
        (json!({ "iam": { "tokens": { "aws": {} } } }), "iam"),
        (json!({ "metadata": { "a": 1 } }), "metadata.a"),
        (json!({ "envVars": { "A=B": "" } }), "envVars"),
        (json!({ "memoryMB": 200_000 }), "largest worker"),
        (json!({ "network": { "egressProxy": { "address": "proxy:1080" } } }), "egressProxy"),
        (json!({ "network": { "denyOut": ["example.com"] } }), "denyOut"),
        (json!({ "network": { "allowOut": ["example.com"] } }), "ALL_TRAFFIC"),
        (json!({ "network": { "allowOut": ["10.0.0.0/33"] } }), "10.0.0.0/33"),
        (json!({ "network": { "rules": placeholder } }), "placeholder"),
        (json!({ "network": { "maskRequestHost": "a\r\nb" } }), "maskRequestHost"),
    ] {
        assert_names(&berm.e2b("POST", "/v2/sandboxes").json(&body).send().expect(400), json!(400), cause);
    }
    assert_eq!(berm.get("/v1/environments").data(200).as_array().unwrap().len(), 1);

    let resize = sandbox.control("POST", "/connect").json(&json!({ "cpuCount": 2 })).send();
    assert_names(&resize.expect(400), json!(400), "cannot resize");
    assert_names(&berm.e2b("GET", "/v2/sandboxes?metadata=a%3D%2500").send().expect(400), json!(400), "NUL");
    assert_names(&berm.get("/v2/sandboxes").expect(401), json!(401), "X-API-KEY");
    assert_names(&sandbox.control("GET", "/logs").send().expect(404), json!(404), "No such route");
}

#[test]
fn malformed_frames_and_bodies_are_refused_and_have_no_effect() {
    let (_berm, sandbox) = start();
    let valid = frame(&json!({ "process": { "cmd": "touch", "args": ["made"] } }));
    let with_flags = |flags: u8| [&[flags], &valid[1..]].concat();
    for (body, cause) in [
        (Vec::new(), "exactly one message"),
        (valid.repeat(2), "exactly one message"),
        (valid[..3].to_vec(), "middle of a frame"),
        (valid[..valid.len() - 1].to_vec(), "middle of a frame"),
        (with_flags(1), "Compression"),
        (b"\0\xff\xff\xff\xff{}".to_vec(), "32 MiB"),
        (b"\0\0\0\0\x02\xff\xfe".to_vec(), "not JSON"),
        (frame(&json!({ "process": { "cmd": 1 } })), "process.cmd"),
        (frame(&json!({ "many": vec![0; 1_100_000] })), "million values"),
        (frame(&json!({ "process": { "cmd": "a\0" } })), "NUL"),
        (frame(&json!({ "process": { "cmd": "absent" } })), "absent"),
    ] {
        let messages: Vec<_> = sandbox.agent("POST", "/process.Process/Start").frames(body).collect();
        assert_eq!(messages.len(), 1);
        assert_names(&messages[0]["error"], json!("invalid_argument"), cause);
    }

    let unary = |method: &str| sandbox.agent("POST", &format!("/process.Process/{method}"));
    let protobuf = unary("List").body("application/proto", "").send();
    assert_names(&protobuf.expect(400), json!("invalid_argument"), "JSON codec");
    let input = json!({ "process": { "pid": 1 }, "input": { "stdin": "not base64!" } });
    assert_names(&unary("SendInput").json(&input).send().expect(400), json!("invalid_argument"), "base64");
    assert_names(&unary("Other").json(&json!({})).send().expect(501), json!("unimplemented"), "method");

    let upload = || sandbox.agent("POST", "/files?path=made");
    let unfinished = "--edge\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\nhalf of a fi";
    let cut_short = upload().body("multipart/form-data; boundary=edge", unfinished).send();
    assert_names(&cut_short.expect(400), json!(400), "multipart/form-data");
    upload().header("Content-Encoding", "gzip").body("application/octet-stream", "plain").send().expect(400);
    sandbox.read("made").expect(404);
}
