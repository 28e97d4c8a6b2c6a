//! A real Vite app in a preview, in headless Chromium.

use berm_harness::{Browser, Setup, bash, node_tools, text};
use serde_json::json;

#[test]
fn a_vite_app_updates_in_the_browser_after_a_file_is_written() {
    let berm = Setup::containers().start();
    let folder = tempfile::tempdir().unwrap();
    let app = berm.app();

    // Upload Vite and its dependencies as the single file `modules.tar`, which the App's install unpacks.
    let vite = "$(npm query '#vite, #vite *' | jq -r '.[].location') node_modules/.bin/vite";
    bash(node_tools(), &format!("tar -cf {:?} {vite}", folder.path().join("modules.tar")));
    bash(&folder, "tar -cf archive modules.tar");
    let archive = std::fs::read(folder.path().join("archive")).unwrap();
    app.request("PUT", "/archive").body("application/x-tar", archive).send().expect(200);

    let write = |name, content: &str| app.write(name, content.as_bytes()).send().expect(200);
    let greet = |greeting| {
        let script =
            format!("document.querySelector('h1').textContent = '{greeting}'; import.meta.hot?.accept();");
        write("main.js", &script)
    };
    write("berm.toml", "install = 'tar -xf modules.tar'");
    write(
        "package.json",
        r#"{"scripts": {"dev": "vite --port $PORT", "build": "vite build", "start": "vite preview --port $PORT"}}"#,
    );
    write("index.html", "<!doctype html><h1></h1><script type=module src=/main.js></script>");
    greet("one");

    let browser = Browser::start();
    let await_heading = |heading| browser.await_text("h1", &[heading]);
    let preview = app.post("/preview", json!({})).send().expect(200);
    browser.open(text(&preview["url"]));
    await_heading("one");
    // The page sees neither the token nor the cookie. `window.kept` would not survive a reload.
    assert_eq!(browser.evaluate("[window.kept = location.search, document.cookie]"), json!(["", ""]));
    greet("two");
    await_heading("two");
    assert_eq!(browser.evaluate("window.kept"), "", "the page was loaded again");

    // Production keeps the deployed version through later edits.
    app.deploy().send().expect(200);
    greet("three");
    browser.open(text(&app.get("").expect(200)["url"]));
    await_heading("two");
}
