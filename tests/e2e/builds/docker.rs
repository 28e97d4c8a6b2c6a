//! Debian's Docker inside an Environment. These tests install packages, so `ops/test slow` runs them.

use berm_harness::{Environment, Internet, Setup, microvm_driver, mirror_addresses, text};
use serde_json::json;

use super::Project;

const DOCKERFILE: &str = "FROM default\nRUN apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends docker.io docker-cli docker-buildx busybox-static iptables\n";

fn start_daemon(environment: &Environment) {
    // dockerd gives up if containerd takes over 15 s to start, which can happen under emulation on a busy host.
    environment.spawn(json!({ "command": "until dockerd; do sleep 1; done", "restart": true }));
    wait_for_daemon(environment);
}

fn wait_for_daemon(environment: &Environment) {
    environment.sh("timeout 170 sh -c 'until docker version >/dev/null 2>&1; do sleep 1; done'");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn docker_runs_in_a_microvm_within_its_policy_and_is_refused_in_a_container() {
    // The image is built in a container, because apt is slow under emulation.
    let mut berm = Setup::containers().set("EGRESS_ALLOW_PRIVATE", mirror_addresses()).start();
    Project::new(DOCKERFILE).build(&berm, "docker", &[]);
    let refused = berm.environment_with(json!({ "name": "x", "image": "docker" })).run("dockerd");
    assert_eq!(refused["error"]["code"], "needs_microvm", "{refused}");

    // The worker may have to build the guest's kernel, which it cannot do behind the test's name server.
    berm.reconfigure(|setup| setup.driver(&microvm_driver()));
    let internet = Internet::start();
    berm.reconfigure(|setup| internet.behind(setup));
    let policy = json!({ "mode": "block-all", "domainExceptions": ["a.test"] });
    let environment =
        berm.environment_with(json!({ "name": "x", "image": "docker", "networkPolicy": policy }));
    let devices = "ip tuntap add probe mode tun; truncate -s 1M /tmp/disk; busybox losetup -f /tmp/disk; busybox losetup -a | cut -d: -f1";
    assert_eq!(environment.sh(&format!("set -e; {devices}")), "/dev/loop0");
    start_daemon(&environment);

    environment.sh(
        r#"set -e; cp /usr/bin/busybox .
        printf 'FROM scratch\nCOPY busybox /bin/\nRUN ["/bin/busybox", "--install", "-s", "/bin"]\n' >Dockerfile
        echo 'RUN mkdir /www && wget -qO /www/index.html http://a.test/hello' >>Dockerfile
        docker build --quiet --tag tool .
        docker network create pair
        docker run --detach --name server --network pair --publish 8080:80 --volume data:/data tool httpd -f -h /www
        docker exec server sh -c 'echo kept >/data/file; echo also >/in-container'"#,
    );
    assert_eq!(
        environment
            .sh("docker run --rm --network pair tool wget -qO- http://server/; curl -s localhost:8080"),
        "hello\nhello"
    );
    for network in ["bridge", "pair"] {
        let fetch = |url: &str| {
            environment.run(&format!("docker run --rm --network {network} tool wget -T 20 -qO- {url}"))
        };
        assert_eq!(text(&fetch("http://a.test/hello")["output"]), "hello\n");
        assert_eq!(fetch("http://b.test/hello")["exitCode"], 1);
        assert_eq!(fetch(&format!("http://{}/hello", internet.address))["exitCode"], 1);
    }

    let fork = environment.fork();
    wait_for_daemon(&fork);
    assert_eq!(
        fork.sh("docker start server >/dev/null; docker exec server cat /data/file /in-container"),
        "kept\nalso"
    );
}
