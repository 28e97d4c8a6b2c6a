//! The ports of an Environment, through links.

use berm_harness::{Browser, Environment, Setup, Visitor, bash, node_tools, text, wait_until};
use serde_json::json;

/// Serves `/workspace` on port 8000, and only on loopback.
fn serve_files(environment: &Environment, content: &str) {
    environment.sh(&format!("echo -n {content} >index.html"));
    let server = "exec python3 -m http.server --bind 127.0.0.1 8000";
    environment.spawn(json!({ "command": server, "restart": true, "keepAwake": false }));
}

#[test]
fn a_link_opens_one_port_of_one_environment_until_its_token_is_revoked() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    let other = berm.stranger().environment();
    serve_files(&environment, "mine");
    let token = berm.post("/v1/tokens", json!({ "name": "visitor" })).send().data(201);
    let client = berm.with_token(text(&token["token"]));
    let as_visitor = Environment { client, id: environment.id.clone(), path: environment.path.clone() };
    let visitor = as_visitor.visitor(8000);
    assert_eq!(visitor.get("/").bytes, b"mine");

    // Neither a link nor a cookie is good for another port, or for another Environment.
    assert_eq!(Visitor { cookie: String::new(), ..visitor.clone() }.get("/").status, 401);
    for link in [environment.link(8001), other.link(8000)] {
        let (elsewhere, path_with_token) = Visitor::at(&berm, &link);
        assert_eq!(Visitor { cookie: visitor.cookie.clone(), ..elsewhere }.get("/").status, 401);
        assert_eq!(Visitor { cookie: String::new(), ..visitor.clone() }.get(&path_with_token).status, 401);
    }
    assert_eq!(visitor.request("POST", "/").header("Origin", "http://app.localhost").send().status, 401);
    let closed = other.visitor(8000).get("/");
    assert_eq!(closed.status, 502);
    assert!(String::from_utf8_lossy(&closed.bytes).contains("Nothing listens on port 8000"));

    let brief = environment.post("/ports/8000/links", json!({ "expiresInSeconds": 1 })).send().data(201);
    let (late, path_with_token) = Visitor::at(&berm, text(&brief["url"]));
    wait_until("the link to expire", || late.get(&path_with_token).status == 401);
    for port in ["0", "65536", "http"] {
        environment.post(&format!("/ports/{port}/links"), json!({})).send().error(400, "invalid_request");
    }
    let label = visitor.host.split('.').next().unwrap();
    berm.post("/api/apps", json!({ "name": "x", "slug": label })).send().error(409, "slug_unavailable");

    // A request starts the stopped Environment, and waits for its service.
    environment.stop();
    assert_eq!(visitor.get("/").bytes, b"mine");
    berm.request("DELETE", &format!("/v1/tokens/{}", text(&token["id"]))).send().expect(200);
    assert_eq!(visitor.get("/").status, 401);
}

#[test]
fn vite_as_a_service_updates_the_page_in_a_browser() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    let folder = tempfile::tempdir().unwrap();
    let archive = folder.path().join("modules.tar");
    let vite = "$(npm query '#vite, #vite *' | jq -r '.[].location') node_modules/.bin/vite";
    bash(node_tools(), &format!("tar -cf {archive:?} {vite}"));
    environment
        .request("PUT", "/archive")
        .body("application/x-tar", std::fs::read(archive).unwrap())
        .send()
        .expect(200);
    let greet = |greeting| {
        let script =
            format!("document.querySelector('h1').textContent = '{greeting}'; import.meta.hot?.accept();");
        environment.request("PUT", "/files/main.js").json(&json!({ "content": script })).send().expect(200);
    };
    environment.sh("echo '<!doctype html><h1></h1><script type=module src=/main.js></script>' >index.html");
    greet("one");
    environment.spawn(json!({ "command": "node_modules/.bin/vite", "restart": true }));

    let browser = Browser::start();
    browser.open(&environment.link(5173));
    browser.await_text("h1", &["one"]);
    // `window.kept` would not survive a reload.
    browser.evaluate("window.kept = true");
    greet("two");
    browser.await_text("h1", &["two"]);
    assert_eq!(browser.evaluate("window.kept"), true, "the page was loaded again");
}
