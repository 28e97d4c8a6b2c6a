//! Writing and deleting files.

use berm_harness::{Setup, in_parallel, wait_until};
use serde_json::json;

use super::start;

#[test]
fn a_write_makes_its_folders_keeps_the_mode_and_belongs_to_editor() {
    let (_berm, app) = start();
    app.request("PUT", "/files/a/b/run").json(&json!({ "content": "echo 1" })).send().expect(200);
    assert_eq!(
        app.sh("stat -c '%U:%G %a' a a/b a/b/run; chmod 750 a/b/run"),
        "editor:editor 755\neditor:editor 755\neditor:editor 644"
    );
    app.request("PUT", "/files/a/b/run").body("text/plain", "{\"content\": 2}").send().expect(200);
    assert_eq!(app.sh("stat -c %a a/b/run; cat a/b/run"), "750\n{\"content\": 2}");
    app.write("x", b"").header("Content-Encoding", "gzip").send().error(415, "unsupported_media_type");
    app.write("a/b/run/below", b"").send().error(400, "invalid_path");
    app.request("PUT", "/files/x").json(&json!({ "text": "" })).send().error(400, "invalid_request");
}

#[test]
fn a_reader_never_sees_half_a_write() {
    let (_berm, app) = start();
    app.write("f", &[b'a'; 1 << 20]).send().expect(200);
    app.sh("while :; do sha256sum <f; done >sums 2>&1 &");
    for round in 0..10 {
        let letter = b'a' + round % 2;
        app.write("f", &vec![letter; 1 << 20]).send().expect(200);
    }
    // Counts distinct checksums and error messages. Only the two whole contents may have been seen.
    assert_eq!(app.sh("grep -E '^.{67}$|:' sums | sort -u | wc -l"), "2");
}

#[test]
fn a_delete_cleans_up_the_folders_that_it_empties() {
    let (_berm, app) = start();
    app.sh("mkdir -p a/b/c; echo 12 >a/b/c/f; touch a/kept");
    assert_eq!(
        app.request("DELETE", "/files/a/b/c/f").send().expect(200),
        json!({ "path": "a/b/c/f", "size": 3 })
    );
    assert_eq!(app.sh("find a"), "a\na/kept");
    app.request("DELETE", "/files/a/b/c/f").send().error(404, "not_found");
    app.request("DELETE", "/files/a").send().error(400, "invalid_path");
}

#[test]
fn conditions_guard_writes_and_deletes() {
    let (_berm, app) = start();
    let create = || app.write("f", b"1").header("If-None-Match", "*").send();
    app.write("f", b"0").header("If-Match", "*").send().error(412, "precondition_failed");
    let first = create();
    create().error(412, "precondition_failed");

    let replies = in_parallel(20, |writer| {
        app.write("f", format!("w{writer}").as_bytes()).header("If-Match", first.header("etag")).send()
    });
    let winners: Vec<_> = (0..20).filter(|writer| replies[*writer].status == 200).collect();
    let losers = replies.iter().filter(|reply| reply.status == 412).count();
    assert_eq!(winners.len(), 1);
    assert_eq!(losers, 19);
    assert_eq!(app.sh("cat f"), format!("w{}", winners[0]));

    let delete = |etag| app.request("DELETE", "/files/f").header("If-Match", etag).send();
    delete(first.header("etag")).error(412, "precondition_failed");
    delete(replies[winners[0]].header("etag")).expect(200);
}

#[test]
fn a_retried_write_is_replayed_and_its_upload_is_not_kept() {
    let (berm, app) = start();
    let write = |content| app.write("f", content).header("If-None-Match", "*").key("k").send();
    let first = write(b"1");
    app.sh("echo 2 >f");
    let again = write(b"1");
    assert_eq!(again.expect(200), first.body);
    assert_eq!(again.header("etag"), first.header("etag"));
    write(b"3").error(409, "idempotency_conflict");
    assert_eq!(app.sh("cat f"), "2");
    let uploads = berm.folder().join("store/uploads");
    wait_until("the uploads to go", || uploads.read_dir().unwrap().count() == 0);
}

#[test]
fn the_limit_is_one_mebibyte_of_content_however_it_is_escaped() {
    let (_berm, app) = start();
    // JSON escapes U+0001 as six bytes, so the request is far larger than the content.
    let write =
        |bytes| app.request("PUT", "/files/f").json(&json!({ "content": "\u{1}".repeat(bytes) })).send();
    assert_eq!(write(1 << 20).expect(200)["size"], 1 << 20);
    write((1 << 20) + 1).error(413, "file_limit");
    app.write("f", &vec![0; (1 << 20) + 1]).send().error(413, "file_limit");
    assert_eq!(app.get("/files/f").expect(200)["content"], "\u{1}".repeat(1 << 20));
}

#[test]
fn a_full_disk_refuses_a_write_and_all_else_works() {
    let (_berm, app) = start();
    app.write("f", b"old").send().expect(200);
    // Fills the disk with an ignored file, again after a sync, and prints the file's size in MiB.
    let filled = app.sh("echo filler >.gitignore; cat /dev/zero 2>/dev/null >filler; sync; cat /dev/zero 2>/dev/null >>filler; du -m filler | cut -f1");
    let filled_mib: i32 = filled.parse().unwrap();
    assert!((768..800).contains(&filled_mib), "{filled}");
    app.write("f", &[1; 1 << 20]).send().error(507, "storage_full");
    assert!(app.git("diff").contains("+old"));
    app.stop();
    assert_eq!(app.bytes("f"), b"old");
    assert_eq!(app.git("status"), "");
    app.request("DELETE", "/files/filler").send().expect(200);
    app.write("f", &[1; 1 << 20]).send().expect(200);
}

#[test]
fn only_an_immediate_edit_passes_a_command_and_a_read_waits_for_none() {
    let mut berm = Setup::containers().workers(0).start();
    let app = berm.app();
    let early = app.write("gone", b"").queue();
    // Only the two immediate edits below can end this command.
    let command = app.command("until [ -e sign ] && [ ! -e gone ]; do sleep 0.05; done; ls").queue();
    let ordinary = app.write("late", b"").queue();
    berm.start_worker(1);
    berm.job_ended(&early);
    assert_eq!(app.list("glob=*"), ["gone"]);

    app.request("PUT", "/files/sign?immediate=true").send().expect(200);
    app.request("DELETE", "/files/gone?immediate=true").send().expect(200);
    assert_eq!(berm.job_ended(&command)["result"]["output"], "sign\n");
    assert_eq!(berm.job_ended(&ordinary)["result"], json!({ "path": "late", "size": 0 }));
}

#[test]
fn edits_of_one_file_that_are_sent_at_once_all_apply() {
    let berm = Setup::containers().start();
    let app = berm.app();
    app.sh("seq 0 5 >file");
    in_parallel(6, |number| {
        let edit = json!({ "old": format!("{number}\n"), "new": format!("{number}!\n") });
        app.request("PATCH", "/files/file").json(&edit).send().expect(200)
    });
    assert_eq!(app.sh("xargs <file"), "0! 1! 2! 3! 4! 5!");
}
