//! A real Vite app in a preview, in headless Chromium.

use std::process::Command;

use berm_harness::{Client, Process, Setup, bash, text, wait_until};
use serde_json::{Value, json};

/// Driven by WebDriver.
struct Browser {
    session: Client,
    _driver: Process,
    _folder: tempfile::TempDir,
}

impl Browser {
    fn start() -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new("chromedriver"));
        command.arg("--port=0").env("TMPDIR", folder.path());
        let driver = Process::start(command, &folder.path().join("log"));
        let port: u16 = driver.await_line("its port", |line| {
            line.split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok()
        });
        let mut flags: Vec<_> = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync".split(' ').collect();
        flags.push("--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND");
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let (url, wishes) = (
            format!("http://127.0.0.1:{port}/session"),
            json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": flags } } } }),
        );
        let session = Client::new(&url, "").post("", wishes).send().expect(200);
        Self {
            session: Client::new(&format!("{url}/{}", text(&session["value"]["sessionId"])), ""),
            _driver: driver,
            _folder: folder,
        }
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.session
            .post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
            .send()
            .body["value"]
            .take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.session.request("DELETE", "").try_send().ok();
    }
}

#[test]
fn a_vite_app_updates_in_the_browser_after_a_file_is_written() {
    let (berm, folder) = (Setup::containers().start(), tempfile::tempdir().unwrap());
    let (app, tools) = (berm.app(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/node"));
    assert!(
        std::fs::exists(format!("{tools}/node_modules/vite")).unwrap(),
        "run `npm ci` in tests/node, as ops/test does"
    );
    bash(
        &folder,
        &format!(
            "tar -C '{tools}' --exclude typescript --exclude '*eslint*' -cf modules.tar node_modules; tar -cf archive modules.tar"
        ),
    );
    app.request("PUT", "/archive")
        .body("application/x-tar", std::fs::read(folder.path().join("archive")).unwrap())
        .send()
        .expect(200);
    let write = |name, content: &str| app.write(name, content.as_bytes()).send().expect(200);
    let greet = |greeting| {
        write(
            "main.js",
            &format!("document.querySelector('h1').textContent = '{greeting}'; import.meta.hot?.accept();"),
        )
    };
    write("berm.toml", "install = 'tar -xf modules.tar'");
    write(
        "package.json",
        r#"{"scripts": {"dev": "vite --port $PORT", "build": "vite build", "start": "vite preview --port $PORT"}}"#,
    );
    write("index.html", "<!doctype html><h1></h1><script type=module src=/main.js></script>");
    greet("one");

    let browser = Browser::start();
    let open = |url: &Value| browser.session.post("/url", json!({ "url": url })).send().expect(200);
    let await_heading = |heading| {
        wait_until(heading, || browser.evaluate("document.querySelector('h1')?.textContent") == heading)
    };
    open(&app.post("/preview", json!({})).send().expect(200)["url"]);
    await_heading("one");
    assert_eq!(browser.evaluate("[window.kept = location.search, document.cookie]"), json!(["", ""]));
    greet("two");
    await_heading("two");
    assert_eq!(browser.evaluate("window.kept"), "", "the page was loaded again");

    app.deploy().send().expect(200);
    greet("three");
    open(&app.get("").expect(200)["url"]);
    await_heading("two");
}
