use berm_harness::{App, Reply, column, refusal_of, text};
use serde_json::json;

use super::start;

const VALUE: &str = "sk-live-4f9a71c2e0";

fn put(app: &App, name: &str, value: &str) -> Reply {
    app.request("PUT", &format!("/secrets/{name}")).json(&json!({ "value": value })).send()
}

#[test]
fn secrets_are_put_listed_and_deleted_within_their_limits() {
    let (_berm, app) = start();
    assert_eq!(put(&app, "_A1", &"x".repeat(64 << 10)).expect(200)["name"], "_A1");
    for (name, value) in [
        ("a", "x"),
        ("1A", "x"),
        ("A-B", "x"),
        (&"A".repeat(129), "x"),
        ("A", ""),
        ("A", &"é".repeat(32_769)),
    ] {
        put(&app, name, value).error(400, "invalid_request");
    }
    for number in 1..100 {
        put(&app, &format!("S{number}"), "x").expect(200);
    }
    put(&app, "MORE", "x").error(409, "limit_reached");
    put(&app, "S1", "y").expect(200);
    assert_eq!(
        app.request("DELETE", "/secrets/S99").send().expect(200),
        json!({ "id": "S99", "deleted": true })
    );
    app.request("DELETE", "/secrets/S99").send().error(404, "not_found");
    assert_eq!(column(&app.get("/secrets?limit=2").expect(200)["results"], "name"), ["S98", "S97"]);
}

#[test]
fn a_value_is_masked_in_pieces_at_the_cut_and_in_gits_output() {
    let (_berm, app) = start();
    put(&app, "KEY", VALUE).expect(200);
    put(&app, "PEM", "first-secret-line\nsecond-secret-line\n").expect(200);
    let (head, tail) = VALUE.split_at(7);
    assert_eq!(
        app.sh(&format!("printf {head}; sleep 0.3; echo {tail} {head}")),
        format!("[secret:KEY] {head}")
    );
    // The secret starts ten bytes before the 64 KiB limit on output.
    let cut = app.command(&format!("head -c 65526 /dev/zero; echo {VALUE}")).send().expect(200);
    assert!(text(&cut["output"]).ends_with("\0[secret:KE"));
    assert_eq!(cut["truncated"], true);

    app.write("f", format!("{VALUE}\nfirst-secret-line\nsecond-secret-line\n").as_bytes()).send().expect(200);
    assert!(app.git("diff").ends_with("+[secret:KEY]\n+[secret:PEM]\n+[secret:PEM]\n"));
    assert!(app.bytes("f").starts_with(VALUE.as_bytes()), "a file's bytes were altered");

    // Puts the secret where text gets cut short: in a diff's hunk header, and in a commit's message.
    app.sh(&format!("printf 'f%068d%s\\n' 0 {VALUE} >f; seq 9 >>f"));
    let commit = app.commit(&format!("{:230}{}", "x", &VALUE[..10]));
    app.sh(&format!("echo 10 >>f; git commit -qam \"$(printf %0230d 0){VALUE}\"; echo 11 >>f"));
    assert!(!app.git("diff").contains(head));
    assert!(text(&commit["message"]).contains(head));
    app.sh("git checkout -q f");
    assert!(text(&app.commit("Nothing")["message"]).ends_with("0[secret:KE"));
}

#[test]
fn a_value_is_in_no_command_row_log_backup_or_reply() {
    let (berm, app) = start();
    let replies = [put(&app, "KEY", VALUE), app.get("/secrets"), app.get("")];
    for reply in &replies {
        assert_eq!(reply.status, 200);
        assert!(!String::from_utf8_lossy(&reply.bytes).contains(VALUE));
    }
    // The brackets keep the search from finding its own text.
    let search =
        "env | grep -c KEY; grep -rs 'sk-liv[e]-4' /app /home /tmp /run /etc /proc/[0-9]*/environ; true";
    assert_eq!(app.sh(search), "0");
    assert_eq!(app.sh(&format!("echo {VALUE}")), "[secret:KEY]");
    app.commit(VALUE);
    app.stop();
    berm.require_nowhere(VALUE);
}

#[test]
fn a_process_with_another_master_key_or_none_refuses_to_start() {
    let (berm, _app) = start();
    let other = berm.folder().join("other.key");
    for role in ["api", "worker"] {
        let mut start = berm.berm(&[role, "--master-key-file", other.to_str().unwrap()]);
        std::fs::remove_file(&other).ok();
        assert!(refusal_of(&mut start).contains("cannot read the master key"));
        std::fs::write(&other, "ab".repeat(32)).unwrap();
        assert!(refusal_of(&mut start).contains("another master key"));
    }
    let master_key = std::fs::read_to_string(berm.folder().join("master.key")).unwrap();
    berm.require_nowhere_in_rows(master_key.trim());
}
