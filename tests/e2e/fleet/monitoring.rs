//! The units, alerts and dashboard in `ops`, against the real programs.

use std::process::Command;

use berm_harness::{Client, Process, Setup, bash, berm, binary, encode, output_of, text, wait_until};
use serde_json::{Value, json};

const OPS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ops");

#[test]
fn the_units_pass_systemds_check_and_their_settings_exist() {
    let folder = tempfile::tempdir().unwrap();
    // Points copies of the units at the binary under test, and prints systemd's complaints about them.
    let script = format!(
        "cp {OPS}/systemd/*.service .; sed -i 's|^ExecStart=berm|ExecStart={}|' *; systemd-analyze verify ./* 2>&1 | grep berm- || true",
        binary().display()
    );
    assert_eq!(bash(&folder, &script), "");
    let mut help = String::new();
    for role in ["api", "worker", "scheduler"] {
        help.push_str(&output_of(berm().args([role, "--help"])));
    }
    for name in bash(OPS, "grep -rhoE 'BERM_[A-Z_]+' systemd").lines() {
        assert!(help.contains(&format!("{name}=")) || help.contains(&format!("{name}]")), "{name}");
    }
}

#[test]
fn the_alerts_pass_promtool_and_they_and_the_dashboard_use_real_metrics() {
    bash(OPS, "promtool check rules prometheus/alerts.yml; promtool test rules prometheus/alerts.test.yml");
    let berm = Setup::containers().set("METRICS_LISTEN", "127.0.0.1:0").start();
    let mut targets = Vec::new();
    for role in ["api", "scheduler", "worker-1"] {
        let mut entry = berm.process(role).await_entry("serving metrics");
        targets.push(entry["address"].take());
    }
    let scrape =
        json!({ "job_name": "berm", "scrape_interval": "200ms", "static_configs": [{ "targets": targets }] });
    let config = json!({ "scrape_configs": [scrape] });
    std::fs::write(berm.folder().join("prometheus.yml"), config.to_string()).unwrap();
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        "--web.listen-address=127.0.0.1:0",
    ]);
    server.current_dir(berm.folder());
    let server = Process::start(server, &berm.folder().join("prometheus.out"));
    let address = server.await_line("its address", |line| {
        Some(line.split_once("Listening on\" address=")?.1.trim().to_owned())
    });
    let prometheus = Client::new(&format!("http://{address}"), "");
    // Some metrics appear only after a sandbox has done some work.
    let environment = berm.environment();
    for _ in 0..2 {
        environment.sh("date >f");
        environment.await_state("paused");
    }

    let dashboard: Value = serde_json::from_str(include_str!("../../../ops/grafana/berm.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let panel_targets = panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let dashboard_queries = panel_targets.map(|target| text(&target["expr"]));
    let alert_metrics = bash(OPS, "grep -oE 'berm_[a-z_]+' prometheus/alerts.yml");
    for query in dashboard_queries.chain(alert_metrics.lines()) {
        let path = format!("/api/v1/query?query={}", encode(&query.replace("$__rate_interval", "1m")));
        wait_until(query, || prometheus.get(&path).body["data"]["result"].get(0).is_some());
    }
}
