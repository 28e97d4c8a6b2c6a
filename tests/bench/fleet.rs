//! Placement and the scheduler's duties, with the rows of a large fleet in Postgres and with a tenth of them.

use std::collections::BTreeMap;
use std::time::Duration;

use berm_core::db;
use berm_core::engine::{placement, sandboxes};
use berm_harness::{Client, Cluster, Setup, text, wait_until};
use rustix::process::Signal;

use crate::figures::{Samples, milliseconds, print_as_long};

/// Of the sandboxes, one in twenty runs and one in twenty hibernates. Each has one finished job and one old
/// event, and nothing is due. The workers are only rows, whose leases outlast the benchmark.
const ROWS: &str = "
    INSERT INTO accounts (id, name) SELECT 'acc_' || lpad(n::text, 24, '0'), n FROM generate_series(0, ACCOUNTS - 1) n;
    INSERT INTO workers (id, hostname, pid, home, address, driver, isolation, status, cpus, memory_mib, spare_disk_mib, lease)
        SELECT 'wrk_' || lpad(n::text, 24, '0'), n, 1, n, '', 'container', 'container', 'ready', 64, 262144, 1000000, '1 day'
        FROM generate_series(0, WORKERS - 1) n;
    INSERT INTO sandboxes (id, account_id, owner_id, profile, isolation, image_name, image_digest, cpus, memory_mib, disk_mib,
            state, worker_id, meter_at)
        SELECT 'sbx_' || lpad(n::text, 24, '0'), 'acc_' || lpad((n / 100)::text, 24, '0'), 'env_' || lpad(n::text, 24, '0'),
            'environment', 'container', name, digest, 1, 2048, 10240,
            CASE n % 20 WHEN 0 THEN 'running' WHEN 1 THEN 'hibernated' ELSE 'stopped' END,
            CASE WHEN n % 20 = 0 THEN 'wrk_' || lpad((n / 20 % WORKERS)::text, 24, '0') END, now() + '1 h'
        FROM generate_series(0, ACCOUNTS * 100 - 1) n, image_names;
    INSERT INTO environments (id, account_id, sandbox_id, name, labels, network_policy)
        SELECT owner_id, account_id, id, 'x', '{}', '{}' FROM sandboxes;
    INSERT INTO jobs (id, sandbox_id, account_id, owner_id, kind, work, ahead, immediate, status, finished_at)
        SELECT replace(id, 'sbx', 'job'), id, account_id, owner_id, 'start', '{}', false, false, 'succeeded', now() - interval '1 day'
        FROM sandboxes;
    INSERT INTO events (id, sandbox_id, kind, reason, created_at, is_kept)
        SELECT replace(id, 'sbx', 'evt'), id, 'stopped', 'idle', now() - interval '90 days', true FROM sandboxes";

const WATCH_TIME: Duration = Duration::from_secs(20);

struct Measured {
    placements: Samples,
    /// The mean time of a pass, in milliseconds.
    duties: BTreeMap<String, f64>,
    collection_milliseconds: f64,
}

pub fn run() {
    let [large, small] = [measure(1000, 200), measure(100, 20)];
    let sizes = "a placement among 100,000 sandboxes, 1,000 accounts and 200 workers";
    print_as_long(sizes, "among a tenth", &[large.placements, small.placements]);
    let collection = ("a whole collection", large.collection_milliseconds, small.collection_milliseconds);
    let duties = large.duties.iter().map(|(duty, time)| (duty.as_str(), *time, small.duties[duty]));
    for (what, large, small) in duties.chain([collection]) {
        println!("  {what}: {large:.2} ms; at a tenth: {small:.2} ms; {:.1}× as long", large / small);
    }
}

fn measure(accounts: usize, workers: usize) -> Measured {
    let mut berm = Setup::containers()
        .set("METRICS_LISTEN", "127.0.0.1:0")
        .set("ENV_IDLE_SECONDS", 3600)
        .workers(0)
        .start();
    berm.end("scheduler", Signal::TERM);
    let rows = ROWS.replace("ACCOUNTS", &accounts.to_string()).replace("WORKERS", &workers.to_string());
    for statement in [&rows, "VACUUM ANALYZE", "CHECKPOINT"] {
        berm.database.sql(statement);
    }
    let placements = time_placements(&berm);

    berm.start_scheduler("scheduler");
    let address = berm.process("scheduler").await_entry("serving metrics")["address"].take();
    let metrics = Client::new(&format!("http://{}", text(&address)), "");
    // The first passes open connections and prepare statements.
    std::thread::sleep(WATCH_TIME / 2);
    let before = duty_totals(&metrics);
    std::thread::sleep(WATCH_TIME);
    let after = duty_totals(&metrics);
    let mean = |duty: &String| {
        1000.0 * (after[duty].seconds - before[duty].seconds) / (after[duty].passes - before[duty].passes)
    };
    let duties = after.keys().map(|duty| (duty.clone(), mean(duty))).collect();

    berm.database.sql("UPDATE installation SET collected_at = 'epoch'");
    wait_until("a collection to begin", || {
        !berm.database.sql("SELECT 1 FROM installation WHERE collected_at > 'epoch'").is_empty()
    });
    let begun = duty_totals(&metrics)["garbage"].passes;
    wait_until("the collection to end", || duty_totals(&metrics)["garbage"].passes > begun);
    let collection_milliseconds =
        1000.0 * (duty_totals(&metrics)["garbage"].seconds - after["garbage"].seconds);
    Measured { placements, duties, collection_milliseconds }
}

/// Dispatches stopped sandboxes as a request does, and rolls each placement back.
fn time_placements(berm: &Cluster) -> Samples {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let pool = runtime.block_on(db::connect(&berm.database.url(), Duration::from_secs(60))).unwrap();
    let stopped =
        berm.database.sql("SELECT id FROM sandboxes WHERE state = 'stopped' ORDER BY random() LIMIT 500");
    let place = async |id: &str| {
        let mut db = pool.begin().await.unwrap();
        let sandbox = sandboxes::lock(&mut db, &id.parse().unwrap()).await.unwrap().unwrap();
        placement::dispatch(&mut db, &sandbox).await.unwrap();
        assert!(sandboxes::reread(&mut db, &sandbox.id).await.unwrap().worker_id.is_some());
        db.rollback().await.unwrap();
    };
    stopped.iter().map(|id| milliseconds(|| runtime.block_on(place(id)))).collect()
}

#[derive(Default)]
struct Totals {
    seconds: f64,
    passes: f64,
}

fn duty_totals(metrics: &Client) -> BTreeMap<String, Totals> {
    let mut totals = BTreeMap::<_, Totals>::new();
    for line in String::from_utf8(metrics.get("/metrics").bytes).unwrap().lines() {
        let [series, duty, value] = line.split('"').collect::<Vec<_>>()[..] else { continue };
        let value: f64 = value.trim_start_matches("} ").parse().unwrap_or_default();
        match series {
            "berm_scheduler_pass_seconds_sum{duty=" => {
                totals.entry(duty.to_owned()).or_default().seconds = value
            }
            "berm_scheduler_pass_seconds_count{duty=" => {
                totals.entry(duty.to_owned()).or_default().passes = value
            }
            _ => {}
        }
    }
    totals
}
