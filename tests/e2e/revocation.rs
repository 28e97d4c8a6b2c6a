//! Revoking a token ends the connections that were opened with the token.

use std::io::Read;

use berm_harness::{App, Client, Environment, Setup, Visitor, text, wait_until};
use serde_json::json;

/// Returns a client of `api` with a new token, and the path to `DELETE` to revoke the token.
fn new_token(api: &Client) -> (Client, String) {
    let token = api.post("/v1/tokens", json!({ "name": "doomed" })).send().data(201);
    let client = api.with_token(text(&token["token"]));
    let token_path = format!("/v1/tokens/{}", text(&token["id"]));
    (client, token_path)
}

#[test]
fn terminals_streams_and_waits_end_on_every_api_when_their_token_is_revoked() {
    let mut berm = Setup::containers().start();
    let (client, token_path) = new_token(&berm.start_api("other"));
    let environment = berm.environment();
    let script = "echo public; until [ -e go ]; do sleep 0.1; done; echo private";
    let run = environment.submit(json!({ "command": script }));
    let path = format!("/v1/runs/{}", text(&run["id"]));
    let doomed =
        Environment { client: client.clone(), id: environment.id.clone(), path: environment.path.clone() };
    let mut terminal = doomed.terminal("").unwrap();
    let mut spared = environment.terminal("").unwrap();
    let open_stream = |rest: &str| client.request("GET", &format!("{path}/{rest}")).stream();
    let streams = [open_stream("events"), open_stream("output?follow=true")];

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| client.get(&format!("{path}?wait=60")));
        berm.request("DELETE", &token_path).send().expect(200);
        waiting.join().unwrap().error(401, "unauthenticated");
    });
    assert_eq!(terminal.finish(), (None, "token_revoked".into()));
    for mut stream in streams {
        let mut seen = Vec::new();
        assert!(stream.read_to_end(&mut seen).is_err(), "a stream that was cut looks whole");
        assert!(!String::from_utf8_lossy(&seen).contains("private"));
    }
    spared.type_in("touch go; exit\n");
    assert_eq!(environment.settled(&run)["output"], "public\nprivate\n");
}

#[test]
fn a_previews_link_cookie_and_connections_end_with_the_token_that_asked_for_them() {
    let berm = Setup::containers().start();
    let (client, token_path) = new_token(&berm);
    let app = berm.app();
    app.install_mirror("1");
    let doomed = App { client, id: app.id.clone(), path: app.path.clone() };
    let preview = doomed.post("/preview", json!({})).send().expect(200);
    let (stranger, link) = Visitor::at(&berm, text(&preview["url"]));
    let visitor = doomed.preview();
    let spared = app.preview();
    let mut socket = visitor.web_socket("chat").unwrap();
    let mut held = visitor.request("GET", "/hold").stream();

    berm.request("DELETE", &token_path).send().expect(200);
    assert_eq!(stranger.get(&link).status, 401);
    assert_eq!(visitor.get("/").status, 401);
    assert_eq!(spared.get("/").status, 200);
    assert!(held.read_to_end(&mut Vec::new()).is_err());
    wait_until("the WebSocket to end", || socket.send("ping".into()).and_then(|()| socket.read()).is_err());
}
