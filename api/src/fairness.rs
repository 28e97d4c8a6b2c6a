//! Keeps one account's requests from crowding out those of others in this process.
//!
//! A request takes a *slot* before it uses the database for more than its token. An account has only a few slots,
//! so its further requests wait here, and not in the queue for connections that all accounts share. A request
//! releases its slot when it begins to wait for a job, a worker or its client.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use berm_core::accounts::limits;
use berm_core::accounts::tokens::StoredToken;
use berm_types::failure::{Code, Failure};
use berm_types::id::AccountId;
use sqlx::PgPool;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, sleep_until, timeout};

/// An account's slots while no other account uses this process. They are enough to use every connection.
const SLOTS_WHEN_ALONE: u32 = 24;
const SLOTS_WHEN_SHARING: u32 = 2;
/// While sharing, an account with more waiting requests than this is *flooding*, and has only one slot.
const FLOOD_SIZE: usize = 30;
/// While another account is active, a flooding account's slot rests this many times as long as it was used.
/// Otherwise the flood would keep a CPU busy, and the requests of others would queue for that CPU.
const REST_FACTOR: u32 = 4;
const LONGEST_REST: Duration = Duration::from_millis(100);
/// Another account counts as active for this long after its last request.
const ACTIVE_FOR: Duration = Duration::from_secs(1);
/// The process counts as shared for this long after it has served two different accounts.
const SHARED_FOR: Duration = Duration::from_secs(60);
/// A slot is released this long after it was taken, so that a slow client cannot block its own account.
const SLOT_LIMIT: Duration = Duration::from_secs(1);
const WAIT_LIMIT: Duration = Duration::from_secs(30);
const EVENT_STREAMS_PER_ACCOUNT: usize = 100;

tokio::task_local! {
    static SLOT: RefCell<Option<Slot>>;
}

struct Slot {
    /// `None` only while the slot is being dropped.
    permits: Option<OwnedSemaphorePermit>,
    taken_at: Instant,
    rests_after_use: bool,
}

impl Slot {
    fn expires_at(&self) -> Instant {
        self.taken_at + SLOT_LIMIT
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.rests_after_use {
            let rest = LONGEST_REST.min(REST_FACTOR * self.taken_at.elapsed());
            let permits = self.permits.take();
            tokio::spawn(async move {
                sleep(rest).await;
                drop(permits);
            });
        }
    }
}

/// Middleware that holds the request's slot.
pub async fn hold_slot(request: Request, next: Next) -> Response {
    let handling = async {
        let mut response = std::pin::pin!(next.run(request));
        loop {
            tokio::select! {
                response = &mut response => return response,
                () = release_slot_when_expired() => {}
            }
        }
    };
    SLOT.scope(RefCell::new(None), handling).await
}

/// Also returns, within `SLOT_LIMIT`, if the request has no slot or has taken a new one in the meantime.
async fn release_slot_when_expired() {
    let expires_at = SLOT.with(|held| held.borrow().as_ref().map(Slot::expires_at));
    sleep_until(expires_at.unwrap_or(Instant::now() + SLOT_LIMIT).into()).await;
    SLOT.with(|held| held.borrow_mut().take_if(|slot| slot.expires_at() <= Instant::now()));
}

/// Does nothing if the current task has no slot.
pub fn release_slot() {
    SLOT.try_with(RefCell::take).ok();
}

#[derive(Default)]
pub struct Fairness(Mutex<Accounts>);

#[derive(Default)]
struct Accounts {
    by_id: HashMap<AccountId, Arc<Account>>,
    latest_request: Option<(AccountId, Instant)>,
    shared_at: Option<Instant>,
}

struct Account {
    /// When sharing, a slot takes several permits.
    slots: Arc<Semaphore>,
    /// How many requests wait for a slot.
    waiting: AtomicUsize,
    event_streams: Arc<Semaphore>,
    requests: tokio::sync::Mutex<RequestBudget>,
}

/// Counts one request as waiting, until it is dropped.
struct WaitingRequest<'a>(&'a AtomicUsize);

impl<'a> WaitingRequest<'a> {
    fn count_in(waiting: &'a AtomicUsize) -> Self {
        waiting.fetch_add(1, Relaxed);
        Self(waiting)
    }
}

impl Drop for WaitingRequest<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// This process's part of the account's requests in the present second.
struct RequestBudget {
    left: i32,
    /// Whether the database had no more to give.
    is_exhausted: bool,
    valid_until: Instant,
}

impl Fairness {
    /// Counts a request against its account's rate, and waits for a slot.
    pub async fn admit(&self, pool: &PgPool, token: &StoredToken) -> Result<()> {
        let account = &token.scope.account_id;
        if let Some(per_second) = token.requests_per_second {
            self.count_request(pool, account, per_second).await?;
        }
        self.take_slot(account).await
    }

    /// Does nothing if the request has a slot.
    pub async fn take_slot(&self, account: &AccountId) -> Result<()> {
        if SLOT.try_with(|slot| slot.borrow().is_some()).unwrap_or(true) {
            return Ok(());
        }
        self.note_request(account);
        let account = self.account(account);
        let _waiting = WaitingRequest::count_in(&account.waiting);
        let is_flooding = account.waiting.load(Relaxed) > FLOOD_SIZE;
        let slots = match (self.was_shared_within(SHARED_FOR), is_flooding) {
            (false, _) => SLOTS_WHEN_ALONE,
            (true, false) => SLOTS_WHEN_SHARING,
            (true, true) => 1,
        };
        let busy =
            |_| Failure::new(Code::TooManyConnections, "Too many requests of this account are waiting.");
        let acquiring = account.slots.clone().acquire_many_owned(SLOTS_WHEN_ALONE / slots);
        let acquired = timeout(WAIT_LIMIT, acquiring).await.map_err(busy)??;
        let rests_after_use = is_flooding && self.was_shared_within(ACTIVE_FOR);
        let slot = Slot { permits: Some(acquired), taken_at: Instant::now(), rests_after_use };
        SLOT.with(|held| held.replace(Some(slot)));
        Ok(())
    }

    /// The stream counts as open until the permit is dropped.
    pub fn open_event_stream(&self, account: &AccountId) -> Result<OwnedSemaphorePermit, Failure> {
        let message = format!("The account already has {EVENT_STREAMS_PER_ACCOUNT} streams of events open.");
        let permit = self.account(account).event_streams.clone().try_acquire_owned();
        permit.map_err(|_| Failure::new(Code::TooManyConnections, message))
    }

    async fn count_request(&self, pool: &PgPool, id: &AccountId, per_second: i32) -> Result<()> {
        let account = self.account(id);
        let mut budget = account.requests.lock().await;
        if budget.valid_until <= Instant::now() || (budget.left == 0 && !budget.is_exhausted) {
            let grant = limits::reserve_requests(pool, id, per_second).await?;
            let valid_until = Instant::now() + grant.valid_for;
            *budget = RequestBudget { left: grant.requests, is_exhausted: grant.requests == 0, valid_until };
        }
        let message = format!("The account may make {per_second} requests a second.");
        ensure!(budget.left > 0, Failure::new(Code::RateLimited, message));
        budget.left -= 1;
        Ok(())
    }

    fn note_request(&self, account: &AccountId) {
        let mut accounts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let previous = accounts.latest_request.replace((account.clone(), Instant::now()));
        if previous.is_some_and(|(other, at)| other != *account && at.elapsed() < SHARED_FOR) {
            accounts.shared_at = Some(Instant::now());
        }
    }

    fn was_shared_within(&self, time: Duration) -> bool {
        let accounts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        accounts.shared_at.is_some_and(|at| at.elapsed() < time)
    }

    fn account(&self, id: &AccountId) -> Arc<Account> {
        let new_account = || Account {
            slots: Arc::new(Semaphore::new(SLOTS_WHEN_ALONE as usize)),
            waiting: AtomicUsize::new(0),
            event_streams: Arc::new(Semaphore::new(EVENT_STREAMS_PER_ACCOUNT)),
            requests: RequestBudget { left: 0, is_exhausted: false, valid_until: Instant::now() }.into(),
        };
        let mut accounts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        accounts.by_id.entry(id.clone()).or_insert_with(|| Arc::new(new_account())).clone()
    }
}
