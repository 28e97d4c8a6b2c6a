use serde_json::json;

use super::setup;

/// Answers each connection to port 8000 with the name of its user.
const SERVER: &str = r#"exec perl -MIO::Socket::INET -e '
    $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 5, ReuseAddr => 1) or die;
    while ($client = $listener->accept) {
        1 while <$client> =~ /\S/;
        print $client "HTTP/1.0 200 OK\r\n\r\n$ENV{USER}";
        close $client;
    }'"#;

#[test]
fn processes_take_input_outlast_a_pause_and_serve_ports_and_services_come_back() {
    let berm = setup().set("HIBERNATE_SECONDS", 1).start();
    let environment = berm.environment();
    let echo = "while read -r line; do echo \"$line\"; echo \"$(id -un)\" >&2; done; exit 3";
    let echo =
        environment.spawn(json!({ "command": echo, "stdin": true, "user": "editor", "keepAwake": false }));
    let service =
        json!({ "command": SERVER, "name": "web", "user": "editor", "restart": true, "keepAwake": false });
    let service = environment.spawn(service);
    echo.write("one\n", "").data(200);
    echo.await_output("one\n");

    // A MicroVM goes on to hibernate. A container stays paused, and would otherwise stop after a second.
    environment.sh("true");
    environment.await_state("paused");
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(environment.read()["runtime"]["state"], "paused");
    assert_eq!(environment.visitor(8000).get("/").bytes, b"editor");
    echo.write("two\n", "close=true").data(200);
    assert_eq!(echo.ended()["exitCode"], 3);
    assert_eq!(echo.output(""), "one\ntwo\n");
    assert_eq!(echo.output("stream=stderr"), "editor\neditor\n");

    environment.stop();
    assert_eq!(service.read()["status"], "lost");
    let child = environment.fork();
    assert_eq!(child.visitor(8000).get("/").bytes, b"editor");
    assert_eq!(child.process_named("web").read()["status"], "running");
}
