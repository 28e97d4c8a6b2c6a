//! The API behind nginx.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use berm_harness::{Client, Environment, Process, Setup, free_address, text, wait_until};
use serde_json::json;

use crate::cli::User;

/// Stands for the usual 60 s, and is longer than the time between pings.
const IDLE_SECONDS: u64 = 20;

struct Nginx {
    client: Client,
    _process: Process,
    _folder: tempfile::TempDir,
}

impl Nginx {
    /// Starts nginx with this `location` block, in which berm's real URL replaces the default URL.
    fn before(berm: &Client, location: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let address = free_address();
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; user root; events {{}}
             http {{ access_log off; proxy_read_timeout {IDLE_SECONDS}s; server {{ listen {address}; {location} }} }}"
        );
        let settings = settings.replace("http://127.0.0.1:7070", &berm.url);
        fs::write(folder.path().join("nginx.conf"), settings).unwrap();
        let mut command = Command::new("/usr/sbin/nginx");
        command.arg("-p").arg(folder.path()).args(["-e", "stderr", "-c", "nginx.conf"]);
        let process = Process::start(command, &folder.path().join("log"));
        wait_until("nginx", || TcpStream::connect(address).is_ok());
        Self {
            client: Client::new(&format!("http://{address}"), &berm.token),
            _process: process,
            _folder: folder,
        }
    }
}

#[test]
fn events_arrive_live_and_quiet_streams_outlast_the_proxys_idle_limit() {
    let berm = Setup::containers().start();
    let by_default = Nginx::before(&berm, "location / { proxy_pass http://127.0.0.1:7070; }");
    let page = include_str!("../../../docs/operators/fleet.md");
    let manual_location = page.split("```nginx\n").nth(1).unwrap().split("```").next().unwrap();
    let by_manual = Nginx::before(&berm, manual_location);

    let environment = berm.environment();
    let run = environment
        .submit(json!({ "command": "echo first; until [ -e go ]; do sleep 0.2; done; echo second" }));
    let stream = by_default.client.request("GET", &format!("/v1/runs/{}/events", text(&run["id"]))).stream();
    let mut events =
        BufReader::new(stream).lines().map(Result::unwrap).filter(|line| line.starts_with("data: "));
    // The Run cannot end before the terminal creates `go`, so this event arrives live.
    assert_eq!(events.next().unwrap(), r#"data: {"text":"first\n"}"#);
    let proxied = Environment {
        client: by_manual.client.clone(),
        id: environment.id.clone(),
        path: environment.path.clone(),
    };
    let mut terminal = proxied.terminal("").unwrap();

    // The event stream, the terminal and the command line all stay quiet past nginx's idle limit.
    std::thread::scope(|scope| {
        let follower =
            scope.spawn(|| User::new(&by_default.client).sh(&format!("berm env output {}", environment.id)));
        std::thread::sleep(Duration::from_secs(IDLE_SECONDS + 3));
        terminal.type_in("touch go; exit 5\n");
        assert_eq!(follower.join().unwrap(), "first\nsecond");
    });
    assert_eq!(terminal.finish(), (Some(5), "exited".into()));
    assert_eq!(events.next().unwrap(), r#"data: {"text":"second\n"}"#);
}
