//! Reading files, and the rules for paths.

use berm_harness::{encode, in_parallel, text};
use serde_json::json;

use super::start;

#[test]
fn a_text_file_is_read_whole_or_by_lines() {
    let (_berm, app) = start();
    app.sh("seq 200 >a");
    let whole = app.get("/files/a").expect(200);
    assert_eq!(
        whole,
        json!({ "path": "a", "size": 692, "binary": false, "content": app.sh("cat a") + "\n", "line_count": 200 })
    );
    for (lines, content, start, end) in [
        ("120", "120\n", 120, 120),
        ("9-10", "9\n10\n", 9, 10),
        ("199-", "199\n200\n", 199, 200),
        ("200-999", "200\n", 200, 200),
    ] {
        let part = app.get(&format!("/files/a?lines={lines}")).expect(200);
        assert_eq!(text(&part["content"]), content);
        assert_eq!(part["lines"], json!({ "start": start, "end": end }));
        assert_eq!(part["line_count"], 200);
    }
    app.get("/files/a?lines=201").error(400, "line_out_of_range");
    for lines in ["0", "5-4", "x", "-3", "1-2-3"] {
        let message = app.get(&format!("/files/a?lines={lines}")).error(400, "invalid_request");
        assert!(message.contains("`lines`"));
    }
    app.get("/files/absent").error(404, "not_found");
    app.get("/files/a/below").error(404, "not_found");
}

#[test]
fn bytes_come_back_as_they_were_written() {
    let (_berm, app) = start();
    // Each content with its line count. Content that is not UTF-8 is binary, and has no line count.
    let cases: [(&[u8], _); 7] = [
        (b"a\r\nb\r\n", Some(2)),
        (b"\xef\xbb\xbfa\nb\n", Some(2)),
        (b"a\nb", Some(2)),
        (b"", Some(0)),
        (b"\0\n\n", Some(2)),
        (b"\xff\xfea\0\n\0", None),
        (b"caf\xe9", None),
    ];
    for (bytes, lines) in cases {
        assert_eq!(app.write("f", bytes).send().expect(200), json!({ "path": "f", "size": bytes.len() }));
        let read = app.get("/files/f").expect(200);
        let is_binary = read["binary"] == true;
        assert_eq!(is_binary, lines.is_none());
        assert_eq!(read["line_count"].as_u64(), lines);
        let returned_text = read.get("content").map(|content| text(content).as_bytes());
        let expected_text = lines.map(|_| bytes);
        assert_eq!(returned_text, expected_text);
        assert_eq!(app.bytes("f"), bytes);
        if let Some(content) = read.get("content") {
            app.request("PUT", "/files/g").json(&json!({ "content": content })).send().expect(200);
            app.sh("cmp f g");
        }
    }
}

#[test]
fn the_etag_is_the_quoted_sha256_of_the_whole_file() {
    let (_berm, app) = start();
    let written = app.write("a", b"one\ntwo\n").send();
    let etag = format!("\"{}\"", app.sh("sha256sum a | cut -c1-64"));
    let raw = || app.request("GET", "/files/a").header("Accept", "application/octet-stream");
    for reply in [written, app.get("/files/a"), app.get("/files/a?lines=2"), raw().send()] {
        assert_eq!(reply.header("etag"), etag);
    }
    for known in [etag.clone(), format!("\"other\", W/{etag}"), "*".into()] {
        let reply = raw().header("If-None-Match", &known).send();
        assert_eq!(reply.status, 304);
        assert_eq!(reply.header("etag"), etag);
        assert_eq!(reply.bytes.len(), 0);
    }
    app.sh("echo three >>a");
    app.request("GET", "/files/a").header("If-None-Match", &etag).send().expect(200);
}

#[test]
fn a_large_file_is_read_raw_or_by_lines_and_not_as_json() {
    let (_berm, app) = start();
    app.sh("seq 3000000 >text; head -c 2M /dev/urandom >binary");
    app.get("/files/text").error(413, "file_limit");
    assert_eq!(app.get("/files/text?lines=2999999-").expect(200)["content"], "2999999\n3000000\n");
    assert_eq!(
        app.get("/files/binary").expect(200),
        json!({ "path": "binary", "size": 2 << 20, "binary": true })
    );
    let expected: String = (1..=3_000_000).map(|number| format!("{number}\n")).collect();
    let downloads_match = in_parallel(20, |_| app.bytes("text") == expected.as_bytes());
    assert!(downloads_match.iter().all(|same| *same));
}

#[test]
fn a_malformed_or_reserved_path_is_refused_for_every_method() {
    let (_berm, app) = start();
    let malformed =
        ["", "/etc/passwd", "%2Fa", "a//b", "a/", "..%2Fa", "a%2F..%2Fb", "a%00", "%ff", &"n".repeat(256)];
    let reserved = ".celld/a .dev.vars .dev.vars.x .env .env.local node_modules/a .git/config .GIT/a dist/a .cache/a a/b/.env a/dist/b";
    let require_refusal = |path: &str, code: &str| {
        for method in ["GET", "PUT", "DELETE"] {
            app.request(method, &format!("/files/{path}")).send().error(400, code);
        }
    };
    for path in malformed {
        require_refusal(path, "invalid_path");
    }
    for path in reserved.split(' ') {
        require_refusal(path, "reserved_path");
    }

    // These paths only resemble refused paths.
    for (path, name) in [
        ("a..b", "a..b"),
        ("..a", "..a"),
        (".envrc", ".envrc"),
        ("distant", "distant"),
        ("%252e%252e", "%2e%2e"),
    ] {
        assert_eq!(app.request("PUT", &format!("/files/{path}")).send().expect(200)["path"], name);
    }

    let guide = "/files/.agents/skills/judt-apps/SKILL.md";
    assert!(text(&app.get(guide).expect(200)["content"]).contains("/commands"));
    app.request("DELETE", guide).send().error(400, "reserved_path");
    app.write(".agents/skills/judt-apps/new", b"").send().error(400, "reserved_path");
    app.write(".agents/skills/mine", b"").send().expect(200);
    app.sh("mkdir node_modules dist; touch node_modules/a dist/a");
}

#[test]
fn a_link_is_judged_by_where_it_leads_and_a_fifo_is_refused() {
    let (_berm, app) = start();
    app.sh("echo hush >.env; echo fine >real; ln -s .env env; ln -s /etc etc; ln -s /app/real near; ln -s loop loop
        ln -s .agents/skills/judt-apps guide; ln -s dist/new dangling; mkfifo fifo; mkdir sub; mkfifo sub/.gitignore");
    for (path, code) in [
        ("env", "reserved_path"),
        ("dangling", "reserved_path"),
        ("etc/passwd", "invalid_path"),
        ("loop/a", "invalid_path"),
        ("fifo", "invalid_path"),
        ("sub", "invalid_path"),
    ] {
        for method in ["GET", "PUT", "DELETE"] {
            app.request(method, &format!("/files/{path}")).send().error(400, code);
        }
    }
    app.write("guide/new", b"").send().error(400, "reserved_path");
    app.get("/files?path=etc").error(400, "invalid_path");
    assert_eq!(app.list("glob=*"), ["near", "real"]);
    assert!(app.list("content=hush").is_empty());

    app.write("near", b"through").send().expect(200);
    app.sh("ln -s sub folder");
    for link in ["near", "loop", "folder"] {
        app.request("DELETE", &format!("/files/{link}")).send().expect(200);
    }
    assert_eq!(app.sh("cat real; test ! -L near -a ! -L loop -a ! -L folder -a -d sub"), "through");
}

#[test]
fn a_link_that_is_swapped_in_during_a_request_leaks_nothing() {
    let (_berm, app) = start();
    // Swaps the folder `dir` and the link `other` without end. -100 is AT_FDCWD and 2 is RENAME_EXCHANGE.
    let swap = "import ctypes\nwhile True: ctypes.CDLL(None).renameat2(-100, b'dir', -100, b'other', 2)";
    app.sh(&format!(
        "mkdir dir dist; echo open >dir/f; echo hush >dist/f; ln -s dist other; python3 -c \"{swap}\" &"
    ));
    let mut statuses = std::collections::BTreeSet::new();
    for round in 0..100 {
        let read = app.get("/files/dir/f");
        let found = app.get("/files?content=hush");
        for reply in [&read, &found] {
            assert!(!String::from_utf8_lossy(&reply.bytes).contains("hush"));
        }
        let write_status = if round % 4 == 0 { app.write("dir/f", b"open").send().status } else { 200 };
        statuses.extend([read.status, write_status]);
    }
    assert_eq!(statuses, [200, 400].into());
    assert_eq!(app.sh("pkill python3; cat dist/f"), "hush");
}

#[test]
fn any_name_is_the_same_in_read_list_git_commit_and_restore() {
    let (_berm, app) = start();
    let mut names = [
        "😀.txt",
        "a b",
        "é/ü",
        "it's \"x\"",
        "a+b",
        "#1",
        "what?",
        "-rf",
        "100%",
        ":(glob)*",
        "back\\slash",
    ];
    names.sort();
    for name in names {
        app.write(name, name.as_bytes()).send().expect(200);
    }
    let mut listed = app.list("");
    listed.retain(|name| !name.starts_with(".agents"));
    assert_eq!(listed, names);
    let status = app.git("status");
    assert_eq!(status.lines().collect::<Vec<_>>(), names.map(|name| format!("?? {name}")));
    for name in ["😀.txt", "a b", "é/ü", "-rf"] {
        assert!(app.git("diff").contains(&format!("+++ b/{name}")));
        assert!(app.git("stat").contains(name));
    }

    let commit = app.commit("Names");
    for name in names {
        app.request("DELETE", &format!("/files/{}", encode(name))).send().expect(200);
    }
    app.restore(&commit);
    for name in names {
        assert_eq!(app.bytes(name), name.as_bytes());
    }
}
