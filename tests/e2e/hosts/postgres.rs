use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use berm_harness::{
    Client, Cluster, Process, Setup, bash, free_address, output_of, text, wait_for, wait_until,
};
use serde_json::json;
use url::Url;

fn require_working(berm: &Client) {
    let source = berm.environment();
    source.sh("echo saved >file");
    assert_eq!(source.fork().sh("cat file"), "saved");
    assert_eq!(berm.app().sh("echo done"), "done");
}

/// The sockets of a process that lead to this port, as `ss` shows them.
fn connections(berm: &Cluster, role: &str, port: u16) -> Vec<String> {
    let all = bash("/", &format!("ss -Htnop state established dport = :{port}"));
    let own = format!("pid={},", berm.process(role).pid.id);
    all.lines().filter(|line| line.contains(&own)).map(String::from).collect()
}

#[test]
fn the_fleet_carries_on_when_its_connections_go_silent() {
    let complaints = ["Postgres is away", "error communicating with database", "pool timed out"];
    let berm = Setup::containers()
        .tapping_postgres()
        .set("DATABASE_TIMEOUT_SECONDS", 3)
        .set("APP_IDLE_SECONDS", 2)
        .expecting(&complaints)
        .start();
    let environment = berm.environment();
    let run =
        environment.submit(json!({ "command": "echo once >>count; until [ -e go ]; do sleep 0.1; done" }));
    wait_until("the Run to start", || berm.job(text(&run["jobId"]))["status"] == "running");
    let tap = berm.database.tap();
    let roles = ["api", "scheduler", "worker-1"];
    for role in roles {
        wait_until("keepalives", || {
            let found = connections(&berm, role, tap.address.port());
            !found.is_empty() && found.iter().all(|line| line.contains("timer:(keepalive"))
        });
    }
    let open_connections = || {
        let mut open = Vec::new();
        for role in roles {
            open.extend(connections(&berm, role, tap.address.port()));
        }
        open
    };
    let silenced = open_connections();

    tap.go_silent();
    let write_go = || environment.request("PUT", "/files/go?immediate=true").key("go").send();
    let written = wait_for("the API", || Some(write_go()).filter(|reply| reply.status != 503));
    written.expect(200);
    assert_eq!(environment.settled(&run)["exitCode"], 0);
    let local_address = |line: &String| line.split_whitespace().nth(2).unwrap().to_owned();
    let is_silenced = |line: &String| silenced.iter().any(|old| local_address(old) == local_address(line));
    wait_until("every silent connection to be closed", || !open_connections().iter().any(is_silenced));

    assert_eq!(environment.sh("cat count"), "once");
    assert_eq!(environment.read()["runtime"]["coldRestarts"], 0);
    // Only the scheduler stops an idle App.
    let app = berm.app();
    app.sh("true");
    app.await_status("stopped");
}

#[test]
fn it_works_through_pgbouncer_in_session_mode() {
    let mut berm = Setup::containers().workers(0).start();
    let folder = tempfile::tempdir().unwrap();
    let address = free_address();
    let mut url = Url::parse(&berm.database.url()).unwrap();
    let user = url.username();
    let password = url.password().unwrap();
    let port = url.port().unwrap();
    let settings = format!(
        "[databases]\n* = host=127.0.0.1 port={port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\n\
         unix_socket_dir =\npool_mode = session\ndefault_pool_size = 60\nauth_type = plain\nauth_file = users\nuser = nobody\n",
        address.port()
    );
    fs::write(folder.path().join("pgbouncer.ini"), settings).unwrap();
    fs::write(folder.path().join("users"), format!("\"{user}\" \"{password}\"\n")).unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new("/usr/sbin/pgbouncer");
    command.arg("pgbouncer.ini").current_dir(&folder);
    let pooler = Process::start(command, &folder.path().join("log"));
    wait_until("PgBouncer", || TcpStream::connect(address).is_ok());

    url.set_port(Some(address.port())).unwrap();
    berm.set("DATABASE_URL", &url);
    output_of(&mut berm.berm(&["migrate"]));
    berm.restart_roles();
    require_working(&berm);
    assert!(!connections(&berm, "worker-1", address.port()).is_empty(), "{}", pooler.log());
    // The cluster must shut down while PgBouncer still runs.
    drop(berm);
}

#[test]
fn a_role_with_only_the_grants_of_the_manual_is_enough() {
    let mut berm = Setup::containers().workers(0).start();
    let page = include_str!("../../../docs/operators/fleet.md");
    let grants = page.split("```sql\n").nth(1).unwrap().split("```").next().unwrap();
    let mut url = Url::parse(&berm.database.url()).unwrap();
    fs::write(berm.folder().join("grants.sql"), grants).unwrap();
    bash(berm.folder(), &format!("psql --set ON_ERROR_STOP=1 --file grants.sql {url}"));
    let is_privileged =
        berm.database.sql("SELECT rolsuper OR rolcreatedb FROM pg_roles WHERE rolname = 'berm_fleet'");
    assert_eq!(is_privileged, ["f"]);

    // Set up a second installation from nothing, as the manual's role.
    url.set_username("berm_fleet").unwrap();
    url.set_password(Some("PASSWORD")).unwrap();
    url.set_path("berm");
    berm.set("DATABASE_URL", &url);
    berm.set("STORE_URL", format!("file://{}/other-store", berm.folder().display()));
    berm.set("MASTER_KEY_FILE", berm.folder().join("other.key").display());
    let run = |line: &str| {
        let arguments: Vec<_> = line.split(' ').collect();
        output_of(&mut berm.berm(&arguments))
    };
    for setting_up in ["migrate", "migrate", "image build", "account create team"] {
        run(setting_up);
    }
    let token = run("token create --account team");
    berm.restart_roles();
    require_working(&berm.with_token(&token));
}
