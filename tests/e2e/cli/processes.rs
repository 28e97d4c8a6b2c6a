//! Processes, ports and settings from the command line.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use berm_harness::{Setup, in_parallel};
use rustix::process::Signal;

use super::User;

#[test]
fn processes_are_spawned_fed_followed_and_killed_by_name() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh("berm env create a; berm env spawn a --name up --stdin 'tr a-z A-Z; echo done >&2; exit 4'");
    user.sh("printf 'one\\0' | berm env input a up; echo two | berm env input a up --close");
    assert_eq!(user.sh("berm env logs a up -f 2>errors || echo $?; cat errors"), "ONE\0TWO\n4\ndone");

    user.sh(
        "berm env spawn a --name stubborn 'trap \"echo usr1\" USR1; echo ready; while :; do sleep 0.1; done'",
    );
    user.sh("until berm env logs a stubborn | grep ready; do :; done; berm env kill a stubborn -s USR1");
    user.sh("until berm env logs a stubborn | grep usr1; do :; done; berm env kill a stubborn");
    assert_eq!(
        user.sh("berm env ps a | awk 'NR > 1 { print $2, $3, $4 }' | xargs"),
        "stubborn exited 143 up exited 4"
    );
    user.fails("berm env logs a absent", 1, "no process named");
    user.sh("berm env spawn a --name long seq 500000");
    user.sh("until berm env ps a | grep 'long.*exited'; do :; done");
    assert!(user.sh("berm env logs a long 2>&1 >/dev/null").contains("older bytes of stdout were dropped"));
}

#[test]
fn forward_carries_plain_tcp_both_ways_and_keeps_a_half_close() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    // Reads a connection to its end, and then sends the bytes back in reverse.
    let server = "import socket
listener = socket.create_server(('127.0.0.1', 7000))
while True:
    with listener.accept()[0] as client: client.sendall(client.makefile('rb').read()[::-1])";
    std::fs::write(user.home.path().join("server.py"), server).unwrap();
    user.sh("berm env create a --from .; berm env spawn a --restart python3 server.py; berm env stop a");
    let mut forward = user.start("berm env forward a 0:7000");
    let address: SocketAddr = forward.await_line("its address", |line| line.parse().ok());
    in_parallel(3, |number| {
        let sent: Vec<u8> = (0..2_000_000).map(|index| (index % 251 + number) as u8).collect();
        let mut connection = TcpStream::connect(address).unwrap();
        connection.write_all(&sent).unwrap();
        connection.shutdown(Shutdown::Write).unwrap();
        let mut received = Vec::new();
        connection.read_to_end(&mut received).unwrap();
        assert!(received.iter().eq(sent.iter().rev()));
    });

    user.sh("berm env delete a");
    let mut refused = TcpStream::connect(address).unwrap();
    assert!(refused.read_to_end(&mut Vec::new()).is_err(), "a failed connection looks complete");
    forward.await_line("the cause", |line| line.contains("No such Environment").then_some(()));
    assert!(forward.end(Signal::INT).success());
}

#[test]
fn the_client_changes_every_setting_and_copies_absolute_paths() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh("berm env create a -e A=1 -e B=2 --label k=v --ttl 9999 --harness cat");
    user.sh("berm env set a --name b -e C=3 --unset-env A --user editor --no-ttl --no-harness --label l=w --allow-all --deny x.test");
    let shown = user
        .sh("berm env show b --json | jq -c '[.env, .user, .ttlSeconds, .harness, .labels, .networkPolicy]'");
    let expected = r#"[{"B":"2","C":"3"},"editor",null,null,{"k":"v","l":"w"},{"mode":"allow-all","domainExceptions":["x.test"]}]"#;
    assert_eq!(shown, expected);
    user.fails("berm env set b", 2, "required");
    assert_eq!(user.sh("echo piped | berm run b --stdin --user root 'cat; id -un'"), "piped\nroot");

    user.sh("V=hush-hush berm env credential set b hub --domain a.test --header-from Authorization=V");
    user.sh("berm env credential set b hub --enabled false");
    assert_eq!(user.sh("berm env credential list b | tail -n1 | xargs"), "hub a.test Authorization false");
    user.sh("V=hush-hush berm env mcp set b tools --credential-from TOKEN=V -- node server.js");
    assert_eq!(user.sh("berm env mcp list b | tail -n1 | xargs"), "tools node server.js TOKEN");
    user.fails(
        "berm env credential set b hub --header-from Authorization=hush-hush",
        1,
        "name of a variable",
    );
    user.sh("berm env credential delete b hub; berm env mcp delete b tools");
    user.fails("berm env mcp delete b tools", 1, "no MCP server named");
    user.sh("berm env checkpoint b old; berm env checkpoint b new; berm env delete-checkpoint b old");
    user.fails("berm env rollback b old", 1, "no checkpoint named");

    // The empty folder /tmp must be taken for a folder.
    user.sh("echo hi >note; berm env push b note /tmp; berm env pull b /tmp back");
    assert_eq!(user.sh("berm env pull b /tmp/note -; cat back/note"), "hi\nhi");
}
