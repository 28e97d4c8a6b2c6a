//! The dev server, and who may reach it.

use std::io::{BufRead, BufReader, Write};

use berm_harness::{App, Setup, Visitor, in_parallel, text, wait_until};
use serde_json::json;
use tungstenite::Message;

use super::start_mirror;

fn put_secret(app: &App, value: &str) {
    app.request("PUT", "/secrets/KEY").json(&json!({ "value": value })).send().expect(200);
}

#[test]
fn a_signed_url_is_swapped_for_a_cookie_which_admits_to_that_app_alone() {
    let (berm, app) = start_mirror(Setup::containers());
    let open = || app.post("/preview", json!({})).key("k").send();
    let first = open();
    let preview = open().expect(200);
    assert_eq!(first.body, preview);
    assert_eq!(berm.job(first.header("job-id"))["result"], preview);
    let expires_at: chrono::DateTime<chrono::Utc> = text(&preview["expires_at"]).parse().unwrap();
    let lifetime = expires_at - chrono::Utc::now();
    assert!(lifetime <= chrono::TimeDelta::minutes(5), "{preview}");
    assert!(text(&preview["url"]).starts_with("http://test.preview.localhost:"), "{preview}");

    // The swap redirects to the App's own host, even for a path that looks like another host.
    let (stranger, signed) = Visitor::at(&berm, text(&preview["url"]));
    let swap = stranger.get(&signed.replace("/?", "//x.example/a?b=1&"));
    assert_eq!(swap.status, 307);
    assert_eq!(swap.header("location"), format!("http://{}//x.example/a?b=1", stranger.host));
    assert!(swap.header("set-cookie").contains("HttpOnly"));
    assert!(!swap.header("set-cookie").contains("Domain"));

    let visitor = app.preview();
    let other = berm.app();
    let other_slug = other.get("").expect(200)["slug"].take();
    let at_other_app = Visitor { host: visitor.host.replace("test", text(&other_slug)), ..visitor.clone() };
    let url_token_as_cookie =
        Visitor { cookie: signed.replace("/?berm_token", "berm_preview"), ..visitor.clone() };
    let with_token =
        stranger.request("GET", "/api/me").header("Authorization", &format!("Bearer {}", berm.token));
    let from_another_app = visitor.request("POST", "/").header("Origin", "http://evil.localhost");
    let fetch = |site, mode| {
        visitor
            .request("GET", "/")
            .header("Origin", "null")
            .header("Sec-Fetch-Site", site)
            .header("Sec-Fetch-Mode", mode)
            .send()
    };
    assert_eq!(fetch("same-origin", "navigate").status, 200);
    assert_eq!(fetch("cross-site", "navigate").status, 200);
    for reply in [
        fetch("same-site", "no-cors"),
        stranger.get("/"),
        stranger.get(&format!("{signed}0")),
        at_other_app.get("/"),
        at_other_app.get(&signed),
        url_token_as_cookie.get("/"),
        with_token.send(),
        from_another_app.send(),
    ] {
        reply.expect(401);
    }
    assert_eq!(stranger.web_socket("x").err(), Some(401));
    assert_eq!(other.status(), "stopped");
    // The preview's cookie does not admit to the API.
    berm.with_token("")
        .request("GET", "/api/me")
        .header("Cookie", &visitor.cookie)
        .send()
        .error(401, "unauthenticated");

    // Once the job is over five minutes old, a replay returns a URL that has expired.
    berm.database.sql("UPDATE jobs SET finished_at = finished_at - interval '301 s'");
    let replayed = open().expect(200);
    let (_, expired) = Visitor::at(&berm, text(&replayed["url"]));
    stranger.get(&expired).expect(401);
}

#[test]
fn requests_and_web_sockets_see_one_host_and_bodies_stream_both_ways() {
    let (_berm, app) = start_mirror(Setup::containers());
    let visitor = app.preview();
    let with_more_cookies = Visitor { cookie: format!("a=1; {}; b=2", visitor.cookie), ..visitor.clone() };
    let reply = with_more_cookies.request("PATCH", "/api/me?q=%2F").send();
    let seen = reply.expect(200);
    assert_eq!(seen["method"], "PATCH");
    assert_eq!(seen["url"], "/api/me?q=%2F");
    assert_eq!(seen["headers"]["cookie"], "a=1; b=2");
    assert_eq!(seen["headers"]["host"], visitor.host);
    assert_eq!(seen["env"]["BERM_HOST"], "test.preview.localhost");
    assert_eq!(seen["env"]["PORT"], "3000");
    assert_eq!(seen["headers"]["x-forwarded-for"], "127.0.0.1");
    assert_eq!(reply.headers.get_all("set-cookie").iter().collect::<Vec<_>>(), ["own=1; Path=/"]);
    assert!(!reply.headers.contains_key("x-content-type-options"));

    let mut socket = visitor.web_socket("vite-hmr").unwrap();
    socket.send(Message::text("?")).unwrap();
    assert_eq!(socket.read().unwrap(), Message::text(&visitor.host));

    // `/hold` sends a line, and ends its response only once the file `go` exists.
    let mut lines = BufReader::new(visitor.request("GET", "/hold").stream()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "begun");
    app.sh("touch go");
    assert_eq!(lines.collect::<Vec<_>>(), ["ended"]);
    let body: Vec<_> = (0..8u32 << 20).map(|number| (number % 251) as u8).collect();
    let echoed = visitor.request("POST", "/echo").body("text/plain", body.clone()).send();
    assert!(echoed.bytes == body);

    // The server's refusal arrives although the request's body is never sent in full.
    let mut raw = std::net::TcpStream::connect(visitor.client.url.trim_start_matches("http://")).unwrap();
    let head = format!(
        "POST http://{}/refuse HTTP/1.1\r\nHost: other\r\nCookie: {}\r\nContent-Length: 99999999\r\n\r\n",
        visitor.host, visitor.cookie
    );
    raw.write_all(&[head.as_bytes(), &body].concat()).ok();
    let status_line = BufReader::new(raw).lines().next().unwrap().unwrap();
    assert!(status_line.contains(" 413 "));
    assert_eq!(in_parallel(200, |_| visitor.get("/slow").status), [200; 200]);
}

#[test]
fn the_server_has_the_secrets_under_another_user_and_restarts_when_they_change() {
    let (berm, app) = start_mirror(Setup::containers());
    put_secret(&app, "first-4f9a71c2e0");
    let visitor = app.preview();
    let first = visitor.get("/").expect(200);
    assert_eq!(first["env"]["KEY"], "first-4f9a71c2e0");
    assert_eq!(first["user"], 1001);
    // A command can read neither the server's variables nor its memory, but can reach its port.
    let pry = "server=$(pgrep -u server node); cat /proc/$server/{environ,mem} 2>&1 | grep -c 'Permission denied'; curl -s localhost:3000/slow";
    assert_eq!(app.sh(pry), "2\n1");

    app.sh("touch copy");
    assert_eq!(visitor.get("/write").bytes, b"confined");
    app.commit("Written");
    assert_eq!(
        app.sh("cat version; echo x >>made/open; rm -r made; git ls-files private; stat -c %a version"),
        "1+private\n644"
    );

    assert_eq!(app.preview().get("/").expect(200)["instance"], first["instance"]);
    // A new secret restarts the server, even while a command is running.
    let command = app.command("until [ -e go ]; do sleep 0.05; done").queue();
    put_secret(&app, "second-77c1d09be3");
    let second = visitor.get("/").expect(200);
    app.request("PUT", "/files/go?immediate=true").send().expect(200);
    assert_eq!(berm.job_ended(&command)["result"]["exit_code"], 0);
    assert_eq!(second["env"]["KEY"], "second-77c1d09be3");
    app.post("/preview", json!({ "restart": true })).send().expect(200);
    assert_ne!(visitor.get("/").expect(200)["instance"], second["instance"]);
    let log = ["serving 1 with [secret:KEY]", "serving 1+ with [secret:KEY]", "serving 1+ with [secret:KEY]"];
    wait_until("the log", || app.log("") == log);
    app.stop();
    berm.require_nowhere("first-4f9a71c2e0");
    berm.require_nowhere("second-77c1d09be3");
}

#[test]
fn traffic_keeps_the_app_awake_wakes_it_and_brings_back_a_server_that_exited() {
    let (berm, app) = start_mirror(Setup::containers().set("APP_IDLE_SECONDS", 3));
    app.write("berm.toml", b"dev = 'sleep 900 & node mirror.mjs'").send().expect(200);
    let visitor = app.preview();
    let stops = || app.events().iter().filter(|event| *event == "stopping:idle").count();
    let before = stops();
    for _ in 0..16 {
        visitor.get("/slow").expect(200);
    }
    assert_eq!(stops(), before);
    app.await_status("stopped");
    // Ten requests at once wake the App with a single further `serve` job.
    assert_eq!(in_parallel(10, |_| visitor.get("/").status), [200; 10]);
    let serve_jobs = berm.database.sql("SELECT id FROM jobs WHERE kind = 'serve'");
    assert_eq!(serve_jobs.len(), 2);

    visitor.get("/exit").expect(502);
    visitor.get("/").expect(200);
    app.request("PATCH", "").json(&json!({ "slug": "renamed" })).send().expect(200);
    visitor.get("/").expect(404);
    let moved = Visitor { host: visitor.host.replace("test", "renamed"), ..visitor };
    assert_eq!(moved.get("/").expect(200)["env"]["BERM_HOST"], "renamed.preview.localhost");
    wait_until("the restarts to end", || {
        String::from_utf8_lossy(&moved.get("/exit").bytes).contains("keeps exiting")
    });
    app.preview().get("/").expect(200);
}

#[test]
fn a_server_that_does_not_start_is_refused_with_its_cause_and_output() {
    let berm = Setup::containers().set("SERVER_SECONDS", 2).start();
    let app = berm.app();
    put_secret(&app, "hush-0c44d2");
    for (recipe, cause, detail) in [
        ("dev = 1", "berm.toml is not valid at line 1", ""),
        ("install = 'echo no $KEY; exit 3'\ndev = 'true'", "The install exited with 3", "no\n"),
        ("dev = 'printf \"bad $KEY\"; exit 1'", "exited before it was ready", "bad [secret:KEY]\n"),
        ("dev = 'printf hush; exit 1'", "exited before it was ready", "hush\n"),
        ("dev = 'echo waiting; sleep 900'", "nothing listens on port 3000", "waiting\n"),
        ("", "no `dev` command", ""),
    ] {
        app.write("berm.toml", recipe.as_bytes()).send().expect(200);
        let reply = app.post("/preview", json!({})).send();
        assert!(reply.error(422, "preview_failed").contains(cause), "{}", reply.body);
        assert_eq!(reply.body["error"]["detail"], detail, "{}", reply.body);
    }
    app.write("berm.toml", b"install = 'sleep 900'\ndev = 'true'").send().expect(200);
    let job = app.post("/preview", json!({})).queue();
    wait_until("the install", || berm.job(&job)["status"] == "running");
    berm.post(&format!("/v1/jobs/{job}/cancel"), json!({})).send().expect(200);
    assert_eq!(berm.job_ended(&job)["status"], "cancelled");

    app.install_mirror("1");
    app.sh("PORT=3000 node mirror.mjs & until curl -s localhost:3000; do sleep 0.1; done");
    let message = app.post("/preview", json!({})).send().error(422, "preview_failed");
    assert!(message.contains("Another process listens"));
}

#[test]
fn a_preview_installs_only_when_its_dependencies_have_changed_and_its_log_is_bounded() {
    let (berm, app) = start_mirror(Setup::containers());
    app.write("berm.toml", b"install = 'echo x >>installs'\ndev = 'seq 200000; node mirror.mjs'")
        .send()
        .expect(200);
    let restart_and_count_installs = || {
        app.post("/preview", json!({ "restart": true })).send().expect(200);
        app.sh("wc -l <installs")
    };
    assert_eq!(restart_and_count_installs(), "1");
    assert_eq!(restart_and_count_installs(), "1");
    app.write("packages/a/package.json", b"{}").send().expect(200);
    assert_eq!(restart_and_count_installs(), "2");
    wait_until("the last lines", || {
        app.log("source=preview").ends_with(&["200000".into(), "serving 1 with undefined".into()])
    });
    assert_eq!(berm.database.sql("SELECT count(*) FROM logs"), ["2000"]);
    assert_eq!(app.log("source=production"), [""; 0]);
}

#[test]
fn no_app_gets_the_apis_own_name_and_a_cookie_is_secure_over_https() {
    let setup =
        Setup::containers().set("DOMAIN", "Example.Test").set("PUBLIC_URL", "https://api.example.test");
    let (berm, app) = start_mirror(setup);
    for slug in ["api", "preview"] {
        berm.post("/api/apps", json!({ "name": "x", "slug": slug })).send().error(409, "slug_unavailable");
        app.request("PATCH", "").json(&json!({ "slug": slug })).send().error(409, "slug_unavailable");
    }
    let named_api = berm.app_with(json!({ "name": "API" })).get("").expect(200);
    assert!(text(&named_api["url"]).starts_with("https://api-"));
    berm.request("GET", "/api/me").header("Host", "api.example.test").send().expect(200);
    berm.request("GET", "/api/me").header("Host", "nobody.example.test").send().expect(404);
    let preview = app.post("/preview", json!({})).send().expect(200);
    let (visitor, signed) = Visitor::at(&berm, text(&preview["url"]));
    assert_eq!(visitor.host, "test.preview.example.test");
    assert!(visitor.get(&signed).header("set-cookie").contains("Secure"));
}
