//! The store is encrypted, and the master key can be rotated.

use berm_harness::{Setup, bash, output_of, refusal_of, text};
use serde_json::json;

use super::verify;

#[test]
fn the_store_shows_no_content_and_no_hash_of_any() {
    let mut berm = Setup::containers().with_small_image().start();
    let environment = berm.environment();
    // Amid random bytes, compression leaves the telltale as it is.
    let script = "for n in 1 2 3; do head -c 100K /dev/urandom; echo tell$((1+1))tale; done | tee /file";
    let run = environment.run(script);
    assert!(berm.store_holds("tell2tale"));

    // With no worker, the upload stays in the store.
    berm.stop_worker(1);
    let upload = environment.request("PUT", "/files/upload").json(&json!({ "content": "tell2tale" })).queue();
    let store = berm.folder().join("store");
    assert_eq!(bash(&store, "ls uploads"), format!("{upload}.sealed"));
    assert_eq!(bash(&store, "grep -rlaE 'tell2tale|volumes|/bin/bash' . || true"), "");
    let names = bash(&store, "find .");
    let hashes =
        "SELECT manifest FROM checkpoints UNION SELECT digest FROM images UNION SELECT digest FROM templates";
    assert!(berm.database.sql(hashes).iter().all(|hash| !names.contains(hash)));

    berm.start_worker(2);
    assert_eq!(environment.sh("cat upload; grep -ac tell2tale /file"), "tell2tale3");
    assert_eq!(
        berm.get(&format!("/v1/runs/{}/output", text(&run["id"]))).bytes.len(),
        3 * ((100 << 10) + 10)
    );
    berm.stranger().environment().sh("true");
    assert_eq!(berm.database.sql("SELECT count(*) FROM account_keys"), ["2"]);
}

#[test]
fn rotating_the_master_key_rewrites_no_data_and_the_old_key_works_until_it_is_retired() {
    let mut berm = Setup::containers().with_small_image().start();
    let app = berm.app();
    app.request("PUT", "/secrets/KEY").json(&json!({ "value": "hush-hush" })).send().expect(200);
    let answer = app.command("echo kept >file; echo $RANDOM").key("once").send().expect(200);
    berm.stop_worker(1);
    let stored =
        |berm: &berm_harness::Cluster| bash(berm.folder(), "find store -type f -printf '%p %T@\\n' | sort");
    let stored_before = stored(&berm);

    let mistyped = berm.folder().join("missing/new.key").display().to_string();
    assert!(
        refusal_of(&mut berm.berm(&["master-key", "add", &mistyped])).contains("No such file or directory")
    );
    let new_file = berm.folder().join("new.key").display().to_string();
    let new_id = output_of(&mut berm.berm(&["master-key", "add", &new_file]));
    let listed = output_of(&mut berm.berm(&["master-key", "list"]));
    let old_id = listed.split('\t').next().unwrap();
    assert!(listed.lines().next().unwrap().ends_with("current") && listed.contains(&new_id), "{listed}");
    assert!(refusal_of(&mut berm.berm(&["master-key", "retire", old_id])).contains("this command uses"));
    assert_eq!(stored(&berm), stored_before);

    // The API still has the old key, and calls a worker that has the new one.
    verify(&berm);
    berm.set("MASTER_KEY_FILE", &new_file);
    berm.start_worker(2);
    assert_eq!(app.bytes("file"), b"kept\n");

    output_of(&mut berm.berm(&["master-key", "retire", old_id]));
    let old_file = berm.folder().join("master.key").display().to_string();
    assert!(refusal_of(&mut berm.berm(&["api", "--master-key-file", &old_file])).contains("retired"));
    berm.restart_roles();
    let app = berm_harness::App { client: berm.clone(), ..app };
    assert_eq!(app.sh("cat file; echo hush-hush"), "kept\n[secret:KEY]");
    assert_eq!(app.command("echo kept >file; echo $RANDOM").key("once").send().expect(200), answer);
}
