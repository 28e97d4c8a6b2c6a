//! A sandbox is an ordinary Linux.

use berm_harness::{bash, encode};
use serde_json::json;

use super::setup;

#[test]
fn run_has_its_lock_folder_and_keeps_folders_but_no_files() {
    let berm = setup().start();
    let source = berm.environment();
    source.sh("flock /var/lock/x true");
    source.sh(
        "install -d -o editor -m 2775 /run/server /run/server/sockets /run/gone; echo 7 >/run/server/pid",
    );
    source.sh("rmdir /run/gone");
    let look = "flock /var/lock/x true; stat -c %a /run/lock; find /run/server /run/gone -printf '%p %u %m\\n' 2>/dev/null; true";
    let expected = "1777\n/run/server editor 2775\n/run/server/sockets editor 2775";
    assert_eq!(source.fork().sh(look), expected);
    source.stop();
    assert_eq!(source.sh(look), expected);
    berm.app().sh("flock /var/lock/x true");
}

#[test]
fn what_exists_keeps_its_owner_and_what_is_new_takes_its_folders() {
    let berm = setup().start();
    let environment = berm.environment();
    environment.sh("install -d -o editor -g users theirs; for name in put imported; do install -o editor -g staff -m 640 /dev/null $name; done");
    for path in ["put", "theirs/new/put", "own"] {
        environment.request("PUT", &format!("/files/{path}")).body("text/plain", "new").send().expect(200);
    }
    let folder = tempfile::tempdir().unwrap();
    bash(
        &folder,
        "umask 027; mkdir -p in/theirs/more; cd in; echo new | tee imported theirs/more/imported; chmod 755 theirs; tar -cf ../in.tar *",
    );
    let archive = std::fs::read(folder.path().join("in.tar")).unwrap();
    environment.request("PUT", "/archive").body("application/x-tar", archive).send().expect(200);
    let listing = environment.sh("find * -printf '%p %u:%g %m\\n' | sort");
    assert_eq!(
        listing.lines().collect::<Vec<_>>(),
        [
            "imported editor:staff 640",
            "own root:root 644",
            "put editor:staff 640",
            "theirs editor:users 755",
            "theirs/more editor:users 750",
            "theirs/more/imported editor:users 640",
            "theirs/new editor:users 755",
            "theirs/new/put editor:users 644",
        ]
    );
}

#[test]
fn programs_find_their_name_their_cpus_and_their_streams() {
    let berm = setup().start();
    let settings = json!({ "name": "x", "networkPolicy": { "mode": "block-all" }, "harness": { "command": "su editor -c 'cat /dev/stdin'" } });
    let environment = berm.environment_with(settings);
    let name = environment.id.replace('_', "-").to_lowercase();
    let look = "grep -c myhostname /etc/nsswitch.conf; hostname -f; hostname -i; nproc; su editor -c 'echo x >/dev/stderr'";
    assert_eq!(environment.sh(look), format!("0\n{name}\n127.0.0.1\n1\nx"));
    let run = environment.submit(json!({ "prompt": "read" }));
    assert_eq!(environment.settled(&run)["output"], "read");

    let command = "su editor -c 'echo ready >/dev/stderr'; head -1 | od -An -tx1";
    let mut terminal = environment.terminal(&format!("command={}", encode(command))).unwrap();
    terminal.await_output("ready\r\n");
    // Backspace must erase both bytes of `é`, which leaves `a` (61) and the newline (0a).
    terminal.type_in("aé\x7f\r");
    terminal.finish();
    assert!(terminal.output.ends_with(b"\n 61 0a\r\n"), "{:?}", String::from_utf8_lossy(&terminal.output));
}

#[test]
fn a_program_may_have_more_threads_in_a_larger_sandbox() {
    let berm = setup().start();
    let threads = "python3 -c '
import _thread, time
_thread.stack_size(64 << 10)
for _ in range(1200): _thread.start_new_thread(time.sleep, (900,))
time.sleep(2)'";
    berm.environment().sh(threads);
    let small = berm.environment_with(json!({ "name": "small", "resources": { "memoryMiB": 256 } }));
    assert_eq!(small.run(threads)["error"]["code"], "process_limit");
}
