//! Lists and searches.

use berm_harness::{App, column, encode, text};
use serde_json::json;

use super::start;

/// The paths that a list returns when filtered by one query parameter.
fn by(app: &App, field: &str, value: &str) -> Vec<String> {
    app.list(&format!("{field}={}", encode(value)))
}

#[test]
fn a_list_leaves_out_ignored_files_and_reserved_names() {
    let (_berm, app) = start();
    app.sh("mkdir -p src/{deep,dist} node_modules out; touch a.ts .env src/{b.ts,c.js,x.log,dist/d.ts,deep/{e.ts,f1.md}} node_modules/g.ts out/h.ts
        printf '*.log\\r\\nout/\\r\\n' >.gitignore");
    assert_eq!(
        app.get("/files?glob=a.ts").expect(200),
        json!({ "results": [{ "path": "a.ts", "size": 0 }], "has_more": false, "next_cursor": null })
    );
    for (glob, expected) in [
        ("*.ts", "a.ts"),
        ("**/*.ts", "a.ts src/b.ts src/deep/e.ts"),
        ("src/*.{js,ts}", "src/b.ts src/c.js"),
        ("src/**/f[0-9].m?", "src/deep/f1.md"),
    ] {
        assert_eq!(by(&app, "glob", glob).join(" "), expected);
    }
    for folder in ["src", "src/"] {
        assert_eq!(by(&app, "path", folder), ["src/b.ts", "src/c.js", "src/deep/e.ts", "src/deep/f1.md"]);
    }
    assert_eq!(app.list("path=src/deep&glob=src/**/*.ts"), ["src/deep/e.ts"]);
    assert_eq!(app.list("shallow=true&glob=**/*.ts"), ["a.ts", "src/"]);
    assert_eq!(app.list("shallow=true&path=src"), ["src/b.ts", "src/c.js", "src/deep/"]);
    // Adds a file that is ignored but tracked, and two names that are not UTF-8.
    app.sh(r"git add -f out/h.ts; touch é.md $'\xe9.txt' $'\xe8.txt'");
    assert_eq!(by(&app, "path", "out"), ["out/h.ts"]);
    assert_eq!(by(&app, "glob", "?.md"), ["é.md"]);
    assert_eq!(by(&app, "glob", "*.txt"), ["\u{fffd}E8.txt", "\u{fffd}E9.txt"]);
    for (query, status, code) in [
        ("path=absent", 404, "not_found"),
        ("path=a.ts", 400, "invalid_path"),
        ("path=/app", 400, "invalid_path"),
        ("path=node_modules", 400, "reserved_path"),
        ("glob=[a", 400, "invalid_pattern"),
        ("glob=/a", 400, "invalid_pattern"),
        ("sort=name", 400, "invalid_request"),
        ("content=a&pattern=b", 400, "invalid_request"),
        ("content=a&shallow=true", 400, "invalid_request"),
    ] {
        app.get(&format!("/files?{query}")).error(status, code);
    }
}

#[test]
fn pages_cover_every_file_once_in_each_order() {
    let (_berm, app) = start();
    app.sh("mkdir d; for n in $(seq 100 199); do head -c $((n % 7)) /dev/zero >d/$n; done");
    let by_path: Vec<i32> = (100..200).collect();
    let mut by_size = by_path.clone();
    by_size.sort_by_key(|number| number % 7);
    for (sort, order) in [("path", by_path), ("size", by_size)] {
        let expected: Vec<_> = order.iter().map(|number| format!("d/{number}")).collect();
        for sign in ["", "-"] {
            let mut seen = Vec::new();
            let mut cursor = Some(String::new());
            while let Some(after) = cursor {
                let page =
                    app.get(&format!("/files?path=d&sort={sign}{sort}&limit=25&cursor={after}")).expect(200);
                seen.extend(column(&page["results"], "path"));
                cursor = page["next_cursor"].as_str().map(String::from);
                assert_eq!(page["has_more"], seen.len() < 100);
            }
            if sign == "-" {
                seen.reverse();
            }
            assert_eq!(seen, expected);
        }
    }
    assert_eq!(app.list("path=d").len(), 50);
}

#[test]
fn a_search_counts_lines_and_shows_the_first_twenty() {
    let (_berm, app) = start();
    // A search must skip `binary`, `wide` (UTF-16) and `.env`. `crlf` starts with a byte order mark.
    app.sh(r"yes 'Needle needle' | head -30 >many; printf '\xef\xbb\xbfÉcole\r\nno\r\nécole.\r\n' >crlf; printf 'needle\n\xff' >binary
        printf 'needle' | iconv -t utf-16 >wide; printf 'needle%0400d' 0 >long; echo needle >.env");
    let found = app.get("/files?content=NEEDLE").expect(200)["results"].take();
    assert_eq!(column(&found, "path"), ["long", "many"]);
    assert_eq!(text(&found[0]["matches"][0]["text"]).len(), 300);
    assert_eq!(found[1]["match_count"], 30);
    assert_eq!(found[1]["matches"].as_array().unwrap().len(), 20);
    assert_eq!(found[1]["matches"][11], json!({ "line": 12, "text": "Needle needle" }));

    let matches_in_crlf = |field: &str, value: &str| {
        let page = app.get(&format!("/files?glob=crlf&{field}={}", encode(value))).expect(200);
        page["results"][0]["matches"].clone()
    };
    assert_eq!(
        matches_in_crlf("content", "éCOLE"),
        json!([{ "line": 1, "text": "École" }, { "line": 3, "text": "école." }])
    );
    for (field, value, line) in [
        ("content", "e.", 3),
        ("pattern", r"^\w+e$", 1),
        ("pattern", r"(?<=l)e\.$", 3),
        ("pattern", r"\Ano\z", 2),
        ("pattern", r"^[\w-.]+\Q.\E\h*$", 3),
    ] {
        assert_eq!(line_numbers(&matches_in_crlf(field, value)), [line], "{value}");
    }
    // A line's ending is not part of the line, so no pattern matches the ending.
    for pattern in [r"no\s+é", r"\s$", r"\h"] {
        assert!(matches_in_crlf("pattern", pattern).is_null());
    }
    assert_eq!(by(&app, "pattern", r"(?i)\b(needle) \1"), ["many"]);
}

fn line_numbers(matches: &serde_json::Value) -> Vec<u64> {
    matches.as_array().into_iter().flatten().map(|found| found["line"].as_u64().unwrap()).collect()
}

#[test]
fn a_pattern_that_is_malformed_or_would_not_end_is_refused() {
    let (_berm, app) = start();
    app.sh("printf '%0200d!\\n' 0 >zeroes");
    for pattern in ["(", "a)(b", "(a{1000}){1000}", r"^(0+)+\1$"] {
        app.get(&format!("/files?pattern={}", encode(pattern))).error(400, "invalid_pattern");
    }
    // Without a back-reference, the last pattern runs in linear time.
    assert!(by(&app, "pattern", "^(0+)+$").is_empty());
}
