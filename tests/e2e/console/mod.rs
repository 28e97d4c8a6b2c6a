//! The console, in headless Chromium. The tests reach every control with the keyboard alone.

mod account;
mod apps;
mod batches;
mod environments;
mod terminal;

use std::ops::Deref;

use berm_harness::{Browser, Client, wait_until};
use serde_json::json;

const HOSTILE: &str = r#"<img src=x onerror="window.hit=1"></a><script>window.hit=1</script>"#;
const DIALOG: &str = "//dialog[@open]";
const TAB: char = '\u{e004}';
const ENTER: char = '\u{e007}';
const CONTROL: char = '\u{e009}';
const DESKTOP_WIDTH: u32 = 1280;
const PHONE_WIDTH: u32 = 390;
const LOOKS: [(u32, &str); 4] =
    [(PHONE_WIDTH, "light"), (PHONE_WIDTH, "dark"), (DESKTOP_WIDTH, "dark"), (DESKTOP_WIDTH, "light")];
const MAX_TABS: usize = 200;

struct Console {
    browser: Browser,
    url: String,
}

impl Deref for Console {
    type Target = Browser;

    fn deref(&self) -> &Browser {
        &self.browser
    }
}

impl Console {
    fn sign_in(client: &Client) -> Self {
        let console = Self { browser: Browser::start(), url: format!("{}/console", client.url) };
        console.open(&format!("{}#token={}", console.url, client.token));
        console.emulate(DESKTOP_WIDTH, "light");
        console.await_text("h1", &["Environments"]);
        console
    }

    fn visit(&self, place: &str) {
        self.open(&format!("{}#/{place}", self.url));
    }

    /// Presses Tab until the first element that the XPath finds has the focus.
    #[track_caller]
    fn focus(&self, xpath: &str) {
        let element = format!("document.evaluate({}, document).iterateNext()", json!(xpath));
        wait_until(xpath, || self.evaluate(&format!("{element} !== null")) == true);
        for _ in 0..MAX_TABS {
            if self.evaluate(&format!("{element} === document.activeElement")) == true {
                return;
            }
            self.press(&[TAB]);
        }
        panic!("Tab does not reach {xpath}");
    }

    /// Activates the link or button with this text, below what the XPath `within` finds.
    #[track_caller]
    fn choose(&self, within: &str, label: &str) {
        self.focus(&format!(
            "{within}//*[self::a or self::button or self::summary][normalize-space() = '{label}']"
        ));
        self.press(&[ENTER]);
    }

    /// Replaces the focused field's text, as a paste does.
    fn paste(&self, text: &str) {
        self.press(&[CONTROL, 'a']);
        self.devtools("Input.insertText", json!({ "text": text }));
    }

    #[track_caller]
    fn search(&self, text: &str) {
        self.focus("//input[@type='search']");
        self.paste(text);
    }

    /// Sends text through the page's box for commands or prompts.
    #[track_caller]
    fn send(&self, text: &str) {
        self.focus("//textarea[@name='command']");
        self.paste(text);
        self.press(&[ENTER]);
    }

    /// Fills in the open dialog's fields, by their names, and submits it.
    #[track_caller]
    fn submit(&self, values: &[(&str, &str)]) {
        for (name, value) in values {
            self.focus(&format!("{DIALOG}//*[@name='{name}']"));
            self.paste(value);
        }
        self.focus(&format!("{DIALOG}//button[last()]"));
        self.press(&[ENTER]);
    }

    /// Like [`Self::submit`], and waits for the dialog to close.
    #[track_caller]
    fn answer(&self, values: &[(&str, &str)]) {
        self.submit(values);
        wait_until("the dialog to close", || self.evaluate("document.querySelector('dialog')").is_null());
    }

    /// Requires that the page passes axe and fits its window, at both widths and in both colour schemes.
    /// Also requires that no markup in [`HOSTILE`] became an element or ran, and that the browser has no complaint.
    #[track_caller]
    fn review(&self, name: &str) {
        wait_until("the page to load", || self.evaluate("document.querySelector('.loading')").is_null());
        for (width, scheme) in LOOKS {
            self.emulate(width, scheme);
            self.screenshot(&format!("{name}-{width}-{scheme}"));
            assert_eq!(self.accessibility_faults(), json!([]), "{name} at {width}");
            assert_eq!(
                self.evaluate("document.documentElement.scrollWidth <= innerWidth"),
                true,
                "{name} at {width}"
            );
        }
        let injected = "[window.hit, document.querySelectorAll(':is(main, dialog) :is(img, script)').length]";
        assert_eq!(self.evaluate(injected), json!([null, 0]));
        let mut complaints = self.complaints();
        complaints.retain(|complaint| !complaint.contains("the server responded with a status of 4"));
        assert_eq!(complaints, [""; 0]);
    }
}
