//! The faults, and their healing. Up to two are at work at once.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use berm_harness::{Bucket, Cluster, Fate};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

use super::Plan;
use super::clients::Shared;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Api,
    Scheduler,
    Worker,
}

impl Role {
    pub fn count(self) -> usize {
        if self == Self::Worker { 3 } else { 2 }
    }

    fn name(self, number: usize) -> String {
        match (self, number) {
            (Self::Api, 1) => "api".into(),
            (Self::Scheduler, 1) => "scheduler".into(),
            _ => format!("{self:?}-{number}").to_lowercase(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Kill(Role),
    Freeze(Role),
    TerminateWorker,
    WipeWorker {
        keep_id: bool,
    },
    RestartPostgres,
    CrashPostgres,
    /// The open connections never answer again, and are not reset.
    SilentFailover,
    StoreFails,
    StoreIsLate,
    StoreLosesAnswers,
}

impl Fault {
    pub const ALL: [Self; 17] = {
        use Fault::*;
        use Role::*;
        [
            Kill(Worker),
            Kill(Worker),
            Kill(Api),
            Kill(Scheduler),
            Freeze(Worker),
            Freeze(Worker),
            Freeze(Api),
            Freeze(Scheduler),
            TerminateWorker,
            WipeWorker { keep_id: true },
            WipeWorker { keep_id: false },
            RestartPostgres,
            CrashPostgres,
            SilentFailover,
            StoreFails,
            StoreIsLate,
            StoreLosesAnswers,
        ]
    };

    /// `None` for Postgres and the store.
    fn role(self) -> Option<Role> {
        match self {
            Self::Kill(role) | Self::Freeze(role) => Some(role),
            Self::TerminateWorker | Self::WipeWorker { .. } => Some(Role::Worker),
            _ => None,
        }
    }
}

/// One occurrence of a fault.
#[derive(Clone, Copy)]
struct Blow {
    fault: Fault,
    /// Which process of the fault's role is hit, counting from 1.
    number: usize,
    lasts: Duration,
}

impl Blow {
    /// Postgres and the store count as one target.
    fn shares_target_with(&self, other: &Self) -> bool {
        self.fault.role() == other.fault.role() && self.number == other.number
    }
}

/// What a [`Nemesis`] has done.
pub struct Aftermath {
    /// How often each fault has struck.
    pub struck: BTreeMap<String, usize>,
    /// For each id that a worker has had, the name of its process.
    pub worker_names: HashMap<String, String>,
}

/// Strikes the cluster with faults, and heals them.
pub struct Nemesis<'a> {
    berm: &'a mut Cluster,
    bucket: &'a Bucket,
    shared: &'a Shared,
    /// The blows that are not healed yet, and when each struck.
    ongoing: Vec<(Blow, Instant)>,
    struck: BTreeMap<String, usize>,
    /// For each id that a worker has had, the name of its process.
    worker_names: HashMap<String, String>,
}

impl<'a> Nemesis<'a> {
    pub fn new(berm: &'a mut Cluster, bucket: &'a Bucket, shared: &'a Shared) -> Self {
        let mut nemesis = Self {
            berm,
            bucket,
            shared,
            ongoing: Vec::new(),
            struck: BTreeMap::new(),
            worker_names: HashMap::new(),
        };
        nemesis.start(Role::Api, 2);
        nemesis.start(Role::Scheduler, 2);
        for number in 1..=Role::Worker.count() {
            nemesis.start(Role::Worker, number);
        }
        nemesis
    }

    /// Spreads the faults evenly over the operations.
    pub fn rage(&mut self, plan: &Plan, all_is_well: impl Fn() -> bool) {
        let mut random = StdRng::seed_from_u64(plan.seed);
        // Faults are drawn from a shuffled deck, so the whole of `plan.kinds` strikes before any repeat.
        let mut deck = Vec::new();
        for count in 1..=plan.faults {
            if deck.is_empty() {
                deck.extend(plan.kinds);
                deck.shuffle(&mut random);
            }
            let fault: Fault = deck.remove(0);
            let number = random.random_range(1..=fault.role().map_or(1, Role::count));
            // Some faults end within the lease, and most outlast it. In a plan with one kind, all outlast it.
            let shortest = if plan.kinds.len() == 1 { 4000 } else { 200 };
            let lasts = Duration::from_millis(random.random_range(shortest..6000));
            let blow = Blow { fault, number, lasts };
            let due_after = plan.operations * count / (plan.faults + 1);
            let is_free = |ongoing: &[(Blow, Instant)]| {
                ongoing.len() < 2 && !ongoing.iter().any(|(other, _)| other.shares_target_with(&blow))
            };
            self.wait(&all_is_well, |nemesis| {
                nemesis.shared.operations() >= due_after && is_free(&nemesis.ongoing)
            });
            if all_is_well() {
                self.strike(blow);
            }
        }
        self.wait(&all_is_well, |nemesis| {
            nemesis.shared.operations() >= plan.operations && nemesis.ongoing.is_empty()
        });
    }

    /// Heals blows as they fall due, until `is_ready`. The customers' own deadlines bound the wait.
    fn wait(&mut self, all_is_well: impl Fn() -> bool, is_ready: impl Fn(&Self) -> bool) {
        while !is_ready(self) && (all_is_well() || !self.ongoing.is_empty()) {
            std::thread::sleep(Duration::from_millis(20));
            // No process starts without Postgres and the store.
            let is_shaky = self.ongoing.iter().any(|(blow, _)| blow.fault.role().is_none());
            let is_due = |(blow, since): &(Blow, Instant)| {
                let heals_without_start =
                    blow.fault.role().is_none() || matches!(blow.fault, Fault::Freeze(_));
                since.elapsed() > blow.lasts && (!is_shaky || heals_without_start)
            };
            if let Some(index) = self.ongoing.iter().position(is_due) {
                let (blow, _) = self.ongoing.remove(index);
                self.heal(blow);
            }
        }
    }

    fn strike(&mut self, blow: Blow) {
        // Makes a rule for the tap that gives each request one of these fates at random.
        let sometimes = |fates: &'static [Fate]| move |_: &str| fates[rand::random_range(0..fates.len())];
        const LATE: Fate = Fate::Delay(Duration::from_secs(3));
        match blow.fault {
            Fault::Kill(role) => {
                self.berm.end(&role.name(blow.number), Signal::KILL);
            }
            Fault::Freeze(role) => self.berm.process(&role.name(blow.number)).pid.signal(Signal::STOP),
            Fault::TerminateWorker => self.berm.worker(blow.number).pid.signal(Signal::TERM),
            Fault::WipeWorker { keep_id } => self.berm.wipe_worker(blow.number, keep_id),
            Fault::RestartPostgres => self.berm.database.stop(),
            Fault::CrashPostgres => self.berm.database.crash(),
            Fault::SilentFailover => self.berm.database.tap().go_silent(),
            Fault::StoreFails => self.bucket.tap.on_steps(sometimes(&[
                Fate::Pass,
                Fate::Cut,
                Fate::Refuse(503),
                Fate::Refuse(403),
            ])),
            Fault::StoreIsLate => self.bucket.tap.on_steps(sometimes(&[Fate::Pass, LATE])),
            Fault::StoreLosesAnswers => self.bucket.tap.on_steps(sometimes(&[Fate::Pass, Fate::LoseAnswer])),
        }
        *self.struck.entry(format!("{:?}", blow.fault)).or_default() += 1;
        self.ongoing.push((blow, Instant::now()));
    }

    fn heal(&mut self, Blow { fault, number, .. }: Blow) {
        match (fault, fault.role()) {
            (Fault::Freeze(role), _) => self.berm.process(&role.name(number)).pid.signal(Signal::CONT),
            (_, Some(role)) => {
                if fault == Fault::TerminateWorker {
                    self.berm.end(&role.name(number), Signal::TERM);
                }
                self.start(role, number);
            }
            (_, None) => {
                self.berm.database.start();
                self.bucket.tap.pass_all();
            }
        }
    }

    fn start(&mut self, role: Role, number: usize) {
        match role {
            Role::Api => {
                let api = self.berm.start_api(&role.name(number));
                self.shared.apis.write().unwrap()[number - 1] = api;
            }
            Role::Scheduler => self.berm.start_scheduler(&role.name(number)),
            Role::Worker => {
                self.berm.start_worker(number);
                self.worker_names.insert(self.berm.worker_id(number), role.name(number));
            }
        }
    }

    /// Replaces every worker with a new worker that has an empty folder.
    pub fn wipe_all(mut self) -> Aftermath {
        let keep_id = false;
        for number in 1..=Role::Worker.count() {
            self.berm.wipe_worker(number, keep_id);
        }
        for number in 1..=Role::Worker.count() {
            self.start(Role::Worker, number);
        }
        Aftermath { struck: self.struck, worker_names: self.worker_names }
    }
}
