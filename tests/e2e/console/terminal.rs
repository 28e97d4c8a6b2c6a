use berm_harness::{Setup, text};

use super::{CONTROL, Console, HOSTILE, PHONE_WIDTH};

const ROWS: &str = ".shell .xterm-rows";

/// What the terminal gives to the clipboard.
const COPIED: &str = "(() => {
    const clipboardData = new DataTransfer();
    document.querySelector('.xterm').dispatchEvent(new ClipboardEvent('copy', { clipboardData }));
    return clipboardData.getData('text/plain');
})()";

#[test]
fn the_terminal_keeps_text_whole_stays_responsive_and_can_be_left() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.sh(&format!("echo '{HOSTILE}' >markup"));
    let console = Console::sign_in(&berm);
    console.visit(&format!("environments/{}/terminal", environment.id));
    console.await_text(ROWS, &["# "]);
    let type_in = |keys: &str| console.type_into("//textarea", keys);

    // A long line stays whole in a narrow window, and a selection outlasts further output.
    type_in(
        "clear; seq -s, 100; perl -e '$| = 1; for (1..999) { select $x, $x, $x, 0.2; print qq(\\r$_) }'\n",
    );
    console.await_text(ROWS, &["1,2,3", "100\n"]);
    console.emulate(PHONE_WIDTH, "light");
    console.emulate(1000, "light");
    console.select_line(ROWS, 20, 5);
    let before = console.evaluate("document.querySelector('.xterm-rows').innerText");
    berm_harness::wait_until("more output", || {
        console.evaluate("document.querySelector('.xterm-rows').innerText") != before
    });
    let numbers: Vec<_> = (1..=100).map(|number| number.to_string()).collect();
    assert_eq!(text(&console.evaluate(COPIED)), numbers.join(","));
    console.press(&[CONTROL, 'c']);

    // A flag and a warning sign take two cells each, so the cursor is in column 5.
    type_in(
        "clear; printf '\\xf0\\x9f\\x87\\xaf\\xf0\\x9f\\x87\\xb5\\xe2\\x9a\\xa0\\xef\\xb8\\x8f\\e[6n'; read -sdR at; echo at ${at#*;}\n",
    );
    console.await_text(ROWS, &["at 5"]);
    type_in("yes\n");
    console.await_text(ROWS, &["y\ny\ny\ny"]);
    console.press(&[CONTROL, 'c']);
    // The escape sequence asks the terminal to set the window's title.
    type_in("clear; printf '\\e]0;%s\\a' taken; cat markup; ls -l --color /\n");
    console.await_text(ROWS, &[HOSTILE, "workspace"]);
    assert_eq!(console.evaluate("document.title"), "Environments · berm");
    console.review("terminal");

    type_in("exit\n");
    console.await_text("main", &["The shell has ended"]);
    console.press(&[CONTROL, '.']);
    console.choose("", "Open again");
    console.await_text("main", &["moves the focus out", "# "]);
}
