use std::fs;
use std::path::Path;

use berm_harness::{App, Reply, bash, real_project};

use super::start;

fn import(app: &App, query: &str, archive: &Path) -> Reply {
    app.request("PUT", &format!("/archive{query}"))
        .body("application/zstd", fs::read(archive).unwrap())
        .send()
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_real_project_is_imported_searched_edited_restored_and_exported_intact() {
    let (mut berm, app) = start();
    let folder = tempfile::tempdir().unwrap();
    real_project(&folder.path().join("in"));
    let pack_and_count = "tar -C in --zstd -cf in.tar.zst .; find in ! -type d | wc -l";
    let files: u64 = bash(&folder, pack_and_count).parse().unwrap();
    assert!(files >= 5000, "{files}");
    assert_eq!(import(&app, "", &folder.path().join("in.tar.zst")).expect(200)["files"], files);

    let expected = bash(&folder, "cd in; grep -rlF 'pub struct WalkBuilder' * | LC_ALL=C sort");
    let found = app.list("content=pub+struct+walkbuilder");
    assert_eq!(found.join("\n"), expected);
    let imported = app.commit("Import");
    app.write(&found[0], b"edited").send().expect(200);
    app.sh("rm -r tokio-1*; chmod +x sqlx-core*/Cargo.toml");
    app.commit("Edit");
    berm.stop_worker(1);
    berm.start_worker(2);
    assert_eq!(app.bytes(&found[0]), b"edited");
    app.restore(&imported);

    fs::write(folder.path().join("out.tar.zst"), app.get("/archive").bytes).unwrap();
    // Compares the export with the original: first contents, then each entry's type and mode.
    let compare = "mkdir out; tar -C out -xpf out.tar.zst --exclude=.agents; diff -r --no-dereference in out
        list() { (cd $1; find . -mindepth 1 -printf '%p %y %m\\n' | sort); }; diff <(list in) <(list out)";
    assert_eq!(bash(&folder, compare), "");
}

#[test]
fn an_import_merges_or_replaces_and_both_ways_leave_out_reserved_names() {
    let (_berm, app) = start();
    let folder = tempfile::tempdir().unwrap();
    // Packs the same tree with gzip and with zstd. The tree has reserved names, links and an empty folder.
    bash(&folder, "mkdir -p in/{a,empty,dist,was-file,.git,.agents/skills/judt-apps}; cd in; echo new >a/both; ln a/both twin; ln -s /etc link
        touch .env dist/x .git/config .agents/skills/judt-apps/SKILL.md was-folder; chmod 600 twin; chmod 700 empty; touch -d @1000000000 twin was-folder
        tar -czf ../in.tgz . ./twin; zcat ../in.tgz | pzstd -q >../in.zst");
    // In the App, `was-file` is a file and `was-folder` a folder. In the archive they are the reverse.
    app.sh("mkdir -p a old/node_modules gone/deep was-folder; echo old >a/both; touch a/mine old/{x,node_modules/y} gone/deep/z was-file was-folder/w; echo hush >.env");
    let list = "find . -path ./.git -prune -o -path ./.agents -prune -o ! -type d -print | sort | xargs";
    for (name, lost) in [("was-file", "a file"), ("was-folder", "a folder")] {
        let message = import(&app, "", &folder.path().join("in.tgz")).error(400, "invalid_archive");
        assert!(message.contains(&format!("`{name}` would replace {lost}")), "{message}");
        app.sh(&format!("grep old a/both && rm -r {name}"));
    }
    assert_eq!(import(&app, "", &folder.path().join("in.tgz")).expect(200)["files"], 4);
    assert_eq!(
        app.sh(list),
        "./.env ./a/both ./a/mine ./gone/deep/z ./link ./old/node_modules/y ./old/x ./twin ./was-folder"
    );
    assert_eq!(
        app.sh("cat a/both .env; stat -c '%U %a %h' twin; stat -c %a empty"),
        "new\nhush\neditor 600 2\n700"
    );
    // A new file keeps the archive's time. A changed file is newer than anything built before the import.
    assert_eq!(app.sh("stat -c %Y was-folder; find a/both -newer old/x"), "1000000000\na/both");

    app.sh("rm -r was-*; mkdir was-folder; touch was-file was-folder/w");
    import(&app, "?replace=true", &folder.path().join("in.zst")).expect(200);
    assert_eq!(app.sh(list), "./.env ./a/both ./link ./old/node_modules/y ./twin ./was-folder");
    app.sh("test -s .agents/skills/judt-apps/SKILL.md && test ! -e gone && git log >/dev/null");
    fs::write(folder.path().join("out"), app.get("/archive").bytes).unwrap();
    assert_eq!(
        bash(&folder, "tar -tf out | grep -v ^.agents | xargs"),
        "a/ a/both empty/ link old/ twin was-file/ was-folder"
    );
}

#[test]
fn a_bad_archive_is_refused_with_its_cause_and_changes_nothing() {
    let (_berm, app) = start();
    let folder = tempfile::tempdir().unwrap();
    // Each tar archive starts with a valid `f`, so a partial import would overwrite the App's `f`.
    bash(&folder, "echo new >f; touch x; ln -s /tmp link; mkfifo fifo; seq 9999 >text; : >empty; truncate -s 900M huge
        tar -Pcf up.tar f --transform 's|^x|../x|' x; tar -Pcf root.tar f --transform 's|^x|/x|' x; tar -cf below.tar f link --transform 's|^x|link/x|' x
        tar -cf fifo.tar f fifo; tar -cf - f text | head -c 1024 >cut.tar; tar --zstd -cf - f text | head -c -9 >cut.zst; tar --zstd -cf huge.zst f huge");
    bash(&folder, "tar -cf over.tar f --transform 's|^x|d|' x");
    app.sh("printf old >f; mkdir -p d/e; touch d/e/.env");
    for (file, cause) in [
        ("over.tar", "holds `.env`"),
        ("up.tar", "\"../x\": it would leave"),
        ("root.tar", "would leave"),
        ("below.tar", "below a link"),
        ("fifo.tar", "only files, folders and links"),
        ("cut.tar", "ends too soon"),
        ("cut.zst", "Nothing was imported"),
        ("text", "not a tar archive"),
        ("empty", "not a tar archive"),
    ] {
        let message = import(&app, "?replace=true", &folder.path().join(file)).error(400, "invalid_archive");
        assert!(message.contains(cause), "{file}: {message}");
    }
    import(&app, "", &folder.path().join("huge.zst")).error(507, "storage_full");
    assert_eq!(app.sh("ls . /tmp; cat f; ls -d /.berm* 2>/dev/null; true"), ".:\nd\nf\n\n/tmp:\nold");
}
