//! Headless Chromium, driven by WebDriver.

use std::process::Command;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Client, Process, patience, text, wait_for};

pub struct Browser {
    session: Client,
    _driver: Process,
    _folder: tempfile::TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new("chromedriver"));
        command.arg("--port=0").env("TMPDIR", folder.path());
        let driver = Process::start(command, &folder.path().join("log"));
        let port: u16 = driver.await_line("its port", |line| {
            line.split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok()
        });
        let mut flags: Vec<_> = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --window-size=1280,900".split(' ').collect();
        flags.push("--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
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

    #[track_caller]
    pub fn open(&self, url: &str) {
        self.session.post("/url", json!({ "url": url })).send().expect(200);
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        self.session.post("/execute/sync", script).send().body["value"].take()
    }

    /// Waits until the first element that `selector` finds shows each of `parts`.
    #[track_caller]
    pub fn await_text(&self, selector: &str, parts: &[&str]) {
        let began = Instant::now();
        wait_for(selector, || {
            let shown = self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector)));
            assert!(began.elapsed() < patience() / 3, "{selector} lacks some of {parts:?}: {shown}");
            parts.iter().all(|part| shown.as_str().is_some_and(|shown| shown.contains(part))).then_some(())
        });
    }

    /// Tries until it is there, as a live page can replace an element at any time.
    #[track_caller]
    fn act(&self, xpath: &str, action: &str, body: &Value) {
        wait_for(xpath, || {
            let found =
                self.session.post("/element", json!({ "using": "xpath", "value": xpath })).send().body;
            let element = found["value"]["element-6066-11e4-a52e-4f735466cecf"].as_str()?;
            (self.session.post(&format!("/element/{element}/{action}"), body.clone()).send().status == 200)
                .then_some(())
        });
    }

    /// Clicks the link or button with this text, below what the XPath `within` finds.
    #[track_caller]
    pub fn click(&self, within: &str, label: &str) {
        self.act(
            &format!("{within}//*[self::a or self::button or self::summary][contains(., '{label}')]"),
            "click",
            &json!({}),
        );
    }

    /// A line break is the Enter key.
    #[track_caller]
    pub fn type_into(&self, xpath: &str, keys: &str) {
        self.act(xpath, "value", &json!({ "text": keys }));
    }

    /// The warnings and errors of its console since the last call.
    pub fn complaints(&self) -> Vec<String> {
        crate::column(
            &self.session.post("/se/log", json!({ "type": "browser" })).send().expect(200)["value"],
            "message",
        )
    }

    /// Into the folder `BERM_TEST_SCREENSHOTS`, if that is set.
    pub fn screenshot(&self, name: &str) {
        if let Ok(folder) = std::env::var("BERM_TEST_SCREENSHOTS") {
            let picture = BASE64_STANDARD.decode(text(&self.session.get("/screenshot").expect(200)["value"]));
            std::fs::write(format!("{folder}/{name}.png"), picture.unwrap()).unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.session.request("DELETE", "").try_send().ok();
    }
}
