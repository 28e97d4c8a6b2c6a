//! Headless Chromium, driven by WebDriver.

use std::process::Command;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Client, Process, patience, text, wait_for};

pub struct Browser {
    session: Client,
    _driver: Process,
    folder: tempfile::TempDir,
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
            folder,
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

    /// Sends a command of Chrome's DevTools protocol.
    #[track_caller]
    pub fn devtools(&self, command: &str, parameters: Value) {
        self.session
            .post("/goog/cdp/execute", json!({ "cmd": command, "params": parameters }))
            .send()
            .expect(200);
    }

    /// Sets the page's width, and its colour scheme, `light` or `dark`.
    pub fn emulate(&self, width: u32, scheme: &str) {
        let screen = json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.devtools("Emulation.setEmulatedMedia", json!({ "features": features }));
        // Three frames let the page react.
        self.evaluate("[1, 2, 3].reduce((last) => last.then(() => new Promise(requestAnimationFrame)), Promise.resolve())");
    }

    /// What axe finds wrong with the page, as the names of its rules with the elements that break them.
    pub fn accessibility_faults(&self) -> Value {
        if self.evaluate("typeof axe") == "undefined" {
            let axe = std::fs::read_to_string(crate::node_tools().join("node_modules/axe-core/axe.min.js"));
            self.devtools("Runtime.evaluate", json!({ "expression": axe.unwrap() }));
        }
        self.evaluate(
            "axe.run({ resultTypes: ['violations'], preload: false })
                .then(({ violations }) => violations.map(({ id, nodes }) => [id, nodes[0].html, nodes[0].failureSummary]))",
        )
    }

    /// Presses these keys together, on whatever has the focus. WebDriver gives a character to each special key.
    pub fn press(&self, keys: &[char]) {
        let stroke = |kind: &str, key: &char| json!({ "type": kind, "value": key });
        let downs = keys.iter().map(|key| stroke("keyDown", key));
        let actions: Vec<_> = downs.chain(keys.iter().rev().map(|key| stroke("keyUp", key))).collect();
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": actions });
        self.session.post("/actions", json!({ "actions": [keyboard] })).send().expect(200);
    }

    /// Clicks three times at this point of the first element that `selector` finds, which selects a line.
    pub fn select_line(&self, selector: &str, x: u32, y: u32) {
        let corner =
            self.evaluate(&format!("document.querySelector({}).getBoundingClientRect()", json!(selector)));
        let [x, y] =
            [("x", x), ("y", y)].map(|(axis, offset)| corner[axis].as_f64().unwrap() + f64::from(offset));
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": 3 });
            self.devtools("Input.dispatchMouseEvent", event);
        }
    }

    /// Returns the content of the file that `begin` makes the page download under this name.
    pub fn download(&self, name: &str, begin: impl FnOnce()) -> Vec<u8> {
        let behavior = json!({ "behavior": "allow", "downloadPath": self.folder.path() });
        self.devtools("Browser.setDownloadBehavior", behavior);
        begin();
        wait_for(name, || std::fs::read(self.folder.path().join(name)).ok().filter(|bytes| !bytes.is_empty()))
    }

    /// Waits until the first element that `selector` finds shows each of `parts`.
    #[track_caller]
    pub fn await_text(&self, selector: &str, parts: &[&str]) {
        let began = Instant::now();
        wait_for(selector, || {
            let shown = self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector)));
            assert!(began.elapsed() < patience() / 3, "{selector} lacks some of {parts:?}: {shown}");
            let shown = shown.as_str()?.replace('\u{a0}', " ");
            parts.iter().all(|part| shown.contains(part)).then_some(())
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
