//! Git's modes, commits and restores.

use berm_harness::{column, text};
use serde_json::json;

use super::start;

#[test]
fn the_four_modes_show_changes_and_new_files_and_change_nothing() {
    let (_berm, app) = start();
    app.sh("echo one >old");
    let first = app.commit("First");
    let clean_outputs = ["status", "diff", "stat"].map(|mode| app.git(mode));
    assert_eq!(clean_outputs, ["", "", ""]);

    let hash_repository = "find .git -type f | sort | xargs sha1sum | sha1sum";
    let before = app.sh(&format!("echo two >>old; mkdir d; echo fresh >d/new; {hash_repository}"));
    assert_eq!(app.get("/git").expect(200)["output"], " M old\n?? d/new\n");
    for part in ["+++ b/d/new", "+fresh", " one\n+two"] {
        assert!(app.git("diff").contains(part));
    }
    assert!(app.git("stat").contains("2 files changed, 2 insertions(+)"));
    let history = app.git("history");
    assert!(history.starts_with(text(&first["commit_sha"])));
    assert!(history.lines().next().unwrap().ends_with(" First"));
    assert_eq!(app.sh(hash_repository), before);
    app.get("/git?mode=log").error(400, "invalid_request");

    app.sh("seq 500000 >large");
    assert_eq!(app.get("/git?mode=diff").expect(200)["truncated"], true);
}

#[test]
fn a_commit_takes_one_line_and_with_no_change_is_the_current_one() {
    let (berm, app) = start();
    for message in ["", " ", "a\nb", &"é".repeat(241)] {
        let reply = app.post("/commits", json!({ "message": message })).send();
        assert!(reply.error(400, "invalid_request").contains("`message`"));
    }
    let messages = ["#1 $(touch x) 'q' --amend".to_owned(), "é".repeat(240)];
    let mut commits = Vec::new();
    for message in &messages {
        app.sh("echo x >>f");
        commits.push(app.commit(message));
    }
    assert_eq!(commits[1]["created_by"], berm.get("/api/me").expect(200)["token_id"]);
    assert_eq!(text(&commits[1]["commit_sha"]), app.sh("git rev-parse HEAD; git status --short"));
    assert_eq!(app.commit("Nothing"), commits[1]);
    let listed = app.get("/commits").expect(200);
    assert_eq!(
        column(&listed["results"], "message"),
        [&*messages[1], &*messages[0], "Start from the template blank"]
    );
}

#[test]
fn a_restore_first_commits_unsaved_work_and_leaves_ignored_files() {
    let (berm, app) = start();
    app.sh("echo a >f; echo '*.log' >.gitignore");
    let first = app.commit("A");
    app.sh("echo unsaved >f; touch new kept.log");
    assert_eq!(app.restore(&first)["id"], app.id);
    assert_eq!(
        app.sh("cat f; ls; git rev-parse HEAD"),
        format!("a\nf\nkept.log\n{}", text(&first["commit_sha"]))
    );

    let saved = app.get("/commits").expect(200)["results"][0].take();
    assert_eq!(saved["created_by"], "system");
    app.restore(&saved);
    assert_eq!(app.sh("cat f new"), "unsaved");
    berm.app().post("/restore", json!({ "commit_id": first["id"] })).send().error(404, "not_found");

    app.sh("rm kept.log; mkdir node_modules; touch .env node_modules/a");
    let listed = app.get("/commits").expect(200);
    let oldest = listed["results"].as_array().unwrap().last().unwrap();
    app.restore(oldest);
    assert_eq!(app.sh("ls -A | xargs; git status --short"), ".agents .env .git node_modules");
}

#[test]
fn a_restore_overwrites_nothing_that_no_commit_has() {
    let (_berm, app) = start();
    app.sh("mkdir lib d; echo old | tee settings lib/a d/f out");
    let first = app.commit("Tracked");
    app.sh("git rm -qr settings lib d out; printf '%s\\n' settings d out >.gitignore");
    app.commit("Ignored");
    // Every path of the first commit now holds work that is ignored or in a nested repository.
    app.sh("mkdir out; git init -q lib; echo mine | tee settings lib/a d out/deep");
    let refusal =
        app.post("/restore", json!({ "commit_id": first["id"] })).send().error(422, "commit_failed");
    assert!(refusal.contains("nested repository lib"), "{refusal}");
    assert_eq!(app.sh("cat lib/a; mv lib moved"), "mine");

    app.restore(&first);
    assert_eq!(app.sh("cat settings lib/a d/f out | uniq"), "old");
    let saved = app.get("/commits").expect(200)["results"][0].take();
    app.restore(&saved);
    assert_eq!(app.sh("cat settings d out/deep moved/a | uniq"), "mine");
}

#[test]
fn every_listed_commit_stays_restorable_whatever_becomes_of_the_repository() {
    let (_berm, app) = start();
    let commit_content = |content: &str| {
        app.sh(&format!("echo {content} >f"));
        app.commit(content)
    };
    let commit_a = commit_content("a");
    let commit_b = commit_content("b");
    // Deletes every object that no ref reaches.
    let collect = "git reflog expire --expire=now --all; git gc --quiet --prune=now";
    for harm in [
        collect,
        &format!("rm -r .git/refs/berm; sed -i /berm/d .git/packed-refs; {collect}"),
        "rm -rf .git",
        "echo junk >.git/index",
        "rm -rf .git/objects/*",
        "rm -rf .git/*",
    ] {
        app.restore(&commit_a);
        app.sh(harm);
        app.restore(&commit_b);
        assert_eq!(app.sh("cat f; git log --format=%s -2; git fsck --no-dangling"), "b\nb\na", "{harm}");
    }
}

#[test]
fn nested_repositories_break_nothing_and_survive_a_stop() {
    let (_berm, app) = start();
    app.sh("git init -q 'em pty'; git init -q full; echo 1 >'em pty/f'; echo 2 >full/f; echo 3 >top
        git -C full add f; git -C full -c user.name=a -c user.email=a@localhost commit -qm x");
    for mode in ["status", "diff", "stat"] {
        assert!(app.git(mode).contains("top"));
    }
    app.commit("Nested");
    app.stop();
    assert_eq!(app.sh("cat 'em pty/f' full/f; git show HEAD:top; git -C full log --format=%s"), "1\n2\n3\nx");
}

#[test]
fn a_stale_lock_a_failing_hook_and_a_detached_head_do_not_stop_a_commit() {
    let (_berm, app) = start();
    // Each hook fails, and leaves the file `ran` if Git calls the hook.
    let hook = "for hook in pre-commit post-commit reference-transaction; do printf '#!/bin/sh\\ntouch ran; exit 1' >.git/hooks/$hook; done; chmod +x .git/hooks/*";
    for state in [
        "git checkout -q --detach",
        "touch .git/index.lock .git/HEAD.lock",
        "git checkout -qb a/b; touch .git/refs/heads/a/b.lock",
        hook,
    ] {
        app.sh(&format!("echo x >>f; {state}"));
        assert_eq!(app.commit("Works")["message"], "Works", "{state}");
        assert_eq!(app.sh("ls; git status --short"), "f");
    }
}

#[test]
fn a_live_lock_is_left_alone_and_a_stop_still_backs_up() {
    let (_berm, app) = start();
    // The lock looks an hour old, but a running process holds the file open.
    app.sh("echo kept >f; sleep 900 3>.git/index.lock &
        until [ -e .git/index.lock ]; do :; done; touch -d '1 hour ago' .git/index.lock");
    let reply = app.post("/commits", json!({ "message": "x" })).send();
    assert!(reply.error(422, "commit_failed").contains("index.lock"));
    app.sh("test -e .git/index.lock");
    app.stop();
    assert_eq!(app.sh("git show HEAD:f"), "kept");
}

#[test]
fn a_merge_in_progress_is_named_kept_through_a_stop_and_concluded_once_resolved() {
    let (_berm, app) = start();
    // Two branches each add `f`, so the merge stops at a conflict.
    app.sh("git config user.name a; git config user.email a@localhost
        for branch in other main; do git checkout -qB $branch main; echo $branch >f; git add f; git commit -qm $branch; done; ! git merge other");
    let reply = app.post("/commits", json!({ "message": "x" })).send();
    assert!(reply.error(422, "commit_failed").contains("f still has conflicts"));
    app.stop();
    assert!(app.events().contains(&"commit_failed:request".into()));
    assert_eq!(app.git("status"), "AA f\n");
    // Staging `f` with its conflict markers does not resolve the conflict.
    app.sh("git add f");
    app.post("/commits", json!({ "message": "x" })).send().error(422, "commit_failed");
    app.write("f", b"both").send().expect(200);
    app.commit("Merge");
    // A merge commit has two parents.
    assert_eq!(app.sh("git log -1 --format=%P | wc -w"), "2");
}
