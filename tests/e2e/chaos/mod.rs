//! Seeded chaos on real processes. Clients work and retry while faults strike, and a checker then
//! reads the history. `BERM_CHAOS="OPERATIONS FAULTS SEED"` makes a longer or another run.

mod checker;
mod clients;
mod faults;
mod witness;

use std::collections::HashSet;
use std::time::Instant;

use berm_harness::{Bucket, Cluster, Internet, Receiver, Setup, output_of, wait_until};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rustix::process::Signal;

use self::clients::{Customer, Shared};
use self::faults::{Aftermath, Fault, Nemesis, Role};
use self::witness::Witness;

const CUSTOMERS: u64 = 6;

struct Plan {
    operations: usize,
    faults: usize,
    seed: u64,
    kinds: &'static [Fault],
    /// SQL that runs on the database before the clients start.
    sabotage: &'static str,
}

/// Returns what the checker has found.
fn run(plan: &Plan) -> Vec<String> {
    let internet = Internet::start();
    let bucket = Bucket::start();
    let began = Instant::now();
    let complaints =
        [r#""level":"WARN""#, r#""duty":"garbage""#, r#""duty":"leftovers""#, "not saved", "not be saved"];
    let setup = Setup::containers()
        .with_small_image()
        .tapping_postgres()
        .set("DATABASE_TIMEOUT_SECONDS", 3)
        .lease(2)
        .set("CHECKPOINT_SECONDS", 2)
        .set("DRAIN_SECONDS", 1)
        .expecting(&complaints);
    let setup = setup
        .set("APP_IDLE_SECONDS", 5)
        .set("HIBERNATE_SECONDS", 5)
        .set("GARBAGE_SECONDS", 2)
        .set("GRACE_SECONDS", 10)
        .set("WEBHOOK_RETRY_SECONDS", 1);
    // `Nemesis::new` starts the workers.
    let setup = internet.behind(setup.workers(0));
    let mut berm = bucket.behind(setup).start();
    berm.database.sql(include_str!("journal.sql"));
    berm.database.sql(plan.sabotage);
    let witness = Witness::start(internet.address);
    let receiver = Receiver::start(internet.address);
    berm.post("/v1/webhooks", serde_json::json!({ "url": receiver.url() })).send().data(201);
    let shared = Shared::new(&berm, witness.port);
    let mut nemesis = Nemesis::new(&mut berm, &bucket, &shared);

    let mut customers = Vec::new();
    for number in 0..CUSTOMERS {
        let random = StdRng::seed_from_u64(plan.seed * 100 + number);
        customers.push(Customer::new(&shared, number, random));
    }
    std::thread::scope(|scope| {
        let mut working = Vec::new();
        for customer in customers.iter_mut() {
            working.push(scope.spawn(move || customer.work()));
        }
        let _dismissal = shared.dismissal();
        // Before the dismissal, only a panic ends a customer's thread.
        let all_is_well = || working.iter().all(|thread| !thread.is_finished());
        nemesis.rage(plan, all_is_well);
    });

    // What was saved must not need any worker's disk.
    let Aftermath { struck, worker_names } = nemesis.wipe_all();
    std::thread::scope(|scope| {
        for customer in customers.iter_mut() {
            scope.spawn(move || customer.inspect());
        }
    });
    output_of(&mut berm.berm(&["verify"]));

    // Once the customers have deleted their sandboxes, no guest, volume or stored object may remain.
    std::thread::scope(|scope| {
        for customer in customers {
            scope.spawn(move || customer.leave());
        }
    });

    wait_until("every job to end", || {
        berm.database.sql("SELECT 1 FROM jobs WHERE finished_at IS NULL").is_empty()
    });
    berm.set("GRACE_SECONDS", 0);
    berm.end("scheduler", Signal::TERM);
    berm.start_scheduler("scheduler");
    wait_until("nothing to be left", || {
        let is_bare = |worker| berm.guests(worker).is_empty() && berm.volumes(worker, "live").is_empty();
        (1..=Role::Worker.count()).all(is_bare) && bucket.sandbox_data().is_empty()
    });

    require_all_events_delivered(&berm, &receiver);
    let history = shared.into_history();
    println!(
        "{} operations and {} faults in {} s: {struck:?}",
        history.len(),
        struck.values().sum::<usize>(),
        began.elapsed().as_secs()
    );
    let tally = "SELECT what || ' ' || count(*) FROM journal WHERE source IN ('jobs', 'events')
        AND what IN ('succeeded', 'failed', 'interrupted', 'state_lost', 'cold_restart') GROUP BY what";
    println!("{:?}", berm.database.sql(tally));
    checker::check(&history, &berm.database, &witness.heard(), &worker_names)
}

fn require_all_events_delivered(berm: &Cluster, receiver: &Receiver) {
    wait_until("the deliveries", || {
        berm.database.sql("SELECT 1 FROM webhook_deliveries WHERE status = 'pending'").is_empty()
    });
    let received: HashSet<_> =
        receiver.received().iter().map(|request| request.headers["webhook-id"].clone()).collect();
    let recorded: HashSet<_> = berm.database.sql("SELECT id FROM account_events").into_iter().collect();
    assert!(!recorded.is_empty());
    assert_eq!(received.symmetric_difference(&recorded).collect::<Vec<_>>(), [""; 0]);
    println!("{} events were delivered.", received.len());
}

#[test]
fn the_guarantees_hold_while_processes_disks_postgres_and_the_store_fail() {
    let given = std::env::var("BERM_CHAOS").unwrap_or(format!("400 {} 1", Fault::ALL.len()));
    let numbers: Vec<usize> = given.split_whitespace().map(|number| number.parse().unwrap()).collect();
    let plan = Plan {
        operations: numbers[0],
        faults: numbers[1],
        seed: numbers[2] as u64,
        kinds: &Fault::ALL,
        sabotage: "",
    };
    let findings = run(&plan);
    assert!(findings.is_empty(), "{findings:#?}");
}

/// The epoch check compares a worker's epoch with the sandbox's. If the sandbox's epoch never changes,
/// every worker passes, even a stale worker.
#[test]
#[ignore = "slow: ops/test slow runs it"]
fn the_checker_fails_when_the_epoch_check_has_no_effect() {
    let sabotage = "CREATE FUNCTION keep_epoch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.epoch = OLD.epoch; RETURN NEW; END';
        CREATE TRIGGER keep_epoch BEFORE UPDATE ON sandboxes FOR EACH ROW EXECUTE FUNCTION keep_epoch()";
    let finds_stale_write = |seed| {
        let plan = Plan { operations: 60, faults: 3, seed, kinds: &[Fault::Freeze(Role::Worker)], sabotage };
        run(&plan).iter().any(|finding| finding.contains("a stale worker's write"))
    };
    // A worker writes late only if it is frozen during a job, which one run may miss.
    assert!((1..=3).any(finds_stale_write));
}
