//! What a token has open ends with it.

use std::io::Read;

use berm_harness::{App, Client, Environment, Setup, Visitor, text, wait_until};
use serde_json::json;

/// A client of `api` with a new token, and the path that revokes that.
fn new_token(api: &Client) -> (Client, String) {
    let token = api.post("/v1/tokens", json!({ "name": "doomed" })).send().data(201);
    (api.with_token(text(&token["token"])), format!("/v1/tokens/{}", text(&token["id"])))
}

#[test]
fn terminals_streams_and_waits_end_on_every_api_when_their_token_is_revoked() {
    let mut berm = Setup::containers().start();
    let (client, token) = new_token(&berm.start_api("other"));
    let environment = berm.environment();
    let run = environment
        .submit(json!({ "command": "echo public; until [ -e go ]; do sleep 0.1; done; echo private" }));
    let path = format!("/v1/runs/{}", text(&run["id"]));
    let doomed =
        Environment { client: client.clone(), id: environment.id.clone(), path: environment.path.clone() };
    let (mut terminal, mut spared) = (doomed.terminal("").unwrap(), environment.terminal("").unwrap());
    let streams = ["events", "output?follow=true"]
        .map(|rest| client.request("GET", &format!("{path}/{rest}")).stream());

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| client.get(&format!("{path}?wait=60")));
        berm.request("DELETE", &token).send().expect(200);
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
    let ((client, token), app) = (new_token(&berm), berm.app());
    app.install_mirror("1");
    let doomed = App { client, id: app.id.clone(), path: app.path.clone() };
    let (stranger, link) =
        Visitor::at(&berm, text(&doomed.post("/preview", json!({})).send().expect(200)["url"]));
    let (visitor, spared) = (doomed.preview(), app.preview());
    let (mut socket, mut held) =
        (visitor.web_socket("chat").unwrap(), visitor.request("GET", "/hold").stream());

    berm.request("DELETE", &token).send().expect(200);
    assert_eq!(
        [stranger.get(&link).status, visitor.get("/").status, spared.get("/").status],
        [401, 401, 200]
    );
    assert!(held.read_to_end(&mut Vec::new()).is_err());
    wait_until("the WebSocket to end", || socket.send("ping".into()).and_then(|()| socket.read()).is_err());
}
