//! Terminals in an Environment, over WebSockets.

use berm_harness::{Setup, Terminal, encode, wait_until};
use serde_json::json;

#[test]
fn a_shell_has_job_control_and_a_size_and_what_it_writes_is_saved() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.sh("true");
    let mut terminal = environment.terminal("cols=100&rows=30").unwrap();
    // The sum makes `sleep2` appear only in the output, and not in the echo of the typed line.
    terminal
        .type_in("stty size; echo $TERM $PWD; echo typed >f; sh -c 'echo sleep$((1+1)); exec sleep 900'\n");
    terminal.await_output("30 100\r\nxterm-256color /workspace\r\nsleep2");
    // Control-C ends the sleep with the exit code 130.
    terminal.type_in("\x03");
    terminal.control(&json!({ "type": "resize", "cols": 132, "rows": 43 }));
    terminal.control(&json!({ "type": "input", "data": "echo $? é; stty size\n" }));
    terminal.await_output("130 é\r\n43 132");
    assert_eq!(environment.fork().sh("cat f"), "typed");
    terminal.type_in("exit 7\n");
    assert_eq!(terminal.finish(), (Some(7), "exited".into()));
}

#[test]
fn all_output_arrives_when_the_program_exits_and_a_large_paste_does_not_block_it() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    for count in [1, 1, 1, 1, 700, 700, 700, 700, 300_000] {
        // The background `sleep` keeps the terminal open after `seq` has exited.
        let script = format!("trap '' HUP; sleep 900 & exec seq {count}");
        let mut terminal = environment.terminal(&format!("command={}", encode(&script))).unwrap();
        assert_eq!(terminal.finish(), (Some(0), "exited".into()));
        let expected: String = (1..=count).map(|number| format!("{number}\r\n")).collect();
        assert!(terminal.output == expected.as_bytes(), "{count}");
    }

    let script = "stty raw -echo; echo ready; head -c 400000";
    let mut terminal = environment.terminal(&format!("command={}", encode(script))).unwrap();
    terminal.await_output("ready\n");
    terminal.type_in(&"x".repeat(400_000));
    let (exit_code, _) = terminal.finish();
    assert_eq!(exit_code, Some(0));
    assert_eq!(terminal.output.len(), 400_006);
}

#[test]
fn output_stays_within_what_the_client_allows_so_little_follows_a_ctrl_c() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    let script = "read; trap 'echo $((6 * 7))' INT; yes; stty raw -echo; echo ready; head -c 3000000";
    let mut terminal = environment.terminal(&format!("command={}", encode(script))).unwrap();
    let allow = |bytes: usize| json!({ "type": "allow", "totalBytes": bytes });
    terminal.control(&allow(1000));
    terminal.type_in("\n");
    terminal.await_output("y\r\n");
    // Meanwhile `yes` would fill every buffer on the way.
    environment.sh("sleep 2");
    terminal.type_in("\x03");
    terminal.control(&allow(200_000));
    terminal.await_output("42\r\nready\n");

    // Input that cannot go on without output does not wait for an allowance.
    terminal.control(&allow(0));
    let mut sender = terminal.socket.get_ref().try_clone().map(Terminal::sending_on).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..30).for_each(|_| sender.type_in(&"x".repeat(100_000)));
            sender.control(&allow(4_000_000));
        });
        assert_eq!(terminal.finish().0, Some(0));
    });
}

#[test]
fn use_of_a_terminal_holds_off_the_pause_for_its_own_idle_time() {
    let berm = Setup::containers()
        .set("ENV_IDLE_SECONDS", 1)
        .set("TERMINAL_IDLE_SECONDS", 4)
        .set("HIBERNATE_SECONDS", 3600)
        .start();
    let environment = berm.environment();
    let mut terminal = environment.terminal("").unwrap();
    let pauses = || environment.events().iter().filter(|event| event.starts_with("paused")).count();
    let awake_until = || berm.database.sql("SELECT awake_until FROM sandboxes").remove(0);
    let require_pause_after = |time: &str| {
        environment.await_state("paused");
        let is_later = format!("SELECT max(created_at) >= '{time}' FROM events WHERE kind = 'paused'");
        assert_eq!(berm.database.sql(&is_later), ["t"]);
    };
    let before = pauses();
    for round in 0..12 {
        terminal.type_in(&format!("echo $(({round}+100))\n"));
        terminal.await_output(&(round + 100).to_string());
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    assert_eq!(pauses(), before);
    let idle_at = berm.database.sql("SELECT now() + interval '4 s'").remove(0);
    terminal.type_in("\n");
    assert_eq!(terminal.finish(), (None, "idle".into()));
    require_pause_after(&idle_at);

    // A terminal holds off the pause even if it ends at once, and even after a later Run.
    for _ in 0..20 {
        let earlier = awake_until();
        environment.terminal("command=true").unwrap().finish();
        assert_ne!(awake_until(), earlier);
    }
    let until = awake_until();
    assert_eq!(environment.sh("pgrep -cx bash; true"), "1");
    require_pause_after(&until);
}

#[test]
fn terminals_are_guarded_limited_and_end_with_their_sandbox() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.get("/terminal").error(400, "invalid_request");
    let as_stranger = berm_harness::Environment {
        client: berm.stranger(),
        id: environment.id.clone(),
        path: environment.path.clone(),
    };
    assert_eq!(as_stranger.terminal("").err(), Some(404));
    assert_eq!(environment.terminal("cols=0").err(), Some(400));

    let mut terminals = Vec::new();
    for _ in 0..16 {
        terminals.push(environment.terminal("command=sleep+900").unwrap());
    }
    assert_eq!(environment.terminal("").err(), Some(429));
    terminals[1].control(&json!({ "type": "resize", "cols": 0, "rows": 1 }));
    let (_, reason) = terminals[1].finish();
    assert!(reason.contains("`cols`"));
    // Closing a terminal hangs up its program, even with input that the program has not read.
    terminals[2].type_in(&"unread\n".repeat(50_000));
    terminals.truncate(1);
    wait_until("the hang-ups", || environment.sh("pgrep -cx sleep") == "1");
    environment.stop();
    let (exit_code, _) = terminals[0].finish();
    assert_ne!(exit_code, Some(0));
}

#[test]
fn a_stop_ends_a_terminals_hold_on_the_pause() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    let terminal = environment.terminal("command=cat").unwrap();
    wait_until("the hold", || berm.database.sql("SELECT awake_until > now() FROM sandboxes") == ["t"]);
    drop(terminal);
    environment.stop();
    environment.sh("true");
    environment.await_state("paused");
}
