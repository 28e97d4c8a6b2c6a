//! Watches on folders. A client either follows a watch as a stream, or polls a watcher that has an id.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use berm_protocol::agent::Reply;
use berm_protocol::files::{RefusalKind, Refused};
use berm_protocol::filesystem::Watch;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::entries::send_in_batches;
use super::inotify::EventCollector;
use crate::async_file::AsyncFile;
use crate::blocking_channel::BlockingChannel;
use crate::users::Identity;

const WATCH_LIMIT: usize = 64;
static WATCH_PERMITS: Semaphore = Semaphore::const_new(WATCH_LIMIT);

/// At the limit, a watcher that has not been polled for this long makes way for a new one.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// The watchers that clients poll, by id.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<u64, PolledWatcher>>);

struct PolledWatcher {
    watcher: Watcher,
    polled_at: Instant,
}

struct Watcher {
    events: Arc<Events>,
    _collecting: AbortOnDropHandle<Result<()>>,
    _permit: SemaphorePermit<'static>,
}

struct Events {
    collector: Mutex<EventCollector>,
    collected: Notify,
}

impl Events {
    fn collector(&self) -> MutexGuard<'_, EventCollector> {
        self.collector.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send_pending(&self, channel: &mut BlockingChannel) -> Result<()> {
        let pending = self.collector().take()?;
        send_in_batches(pending, Reply::Events, channel)
    }

    /// Collects events as they happen, so that a new subfolder is watched at once.
    async fn collect_for_ever(self: Arc<Self>, notifications: AsyncFile) -> Result<()> {
        let has_bytes = |file: &File| match rustix::io::ioctl_fionread(file)? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        };
        let mut is_working = true;
        while is_working {
            notifications.when_readable(has_bytes).await?;
            let events = self.clone();
            is_working = spawn_blocking(move || events.collector().collect()).await?;
            self.collected.notify_one();
        }
        Ok(())
    }
}

impl Watchers {
    /// Sends events until the worker hangs up.
    pub(super) fn follow(&self, user: &Identity, watch: Watch, channel: &mut BlockingChannel) -> Result<()> {
        let watcher = self.start(user, &watch)?;
        let events = &watcher.events;
        channel.send(&Reply::Ready)?;
        while channel.wait_unless_closed(events.collected.notified()).is_some() {
            events.send_pending(channel)?;
            // The failure of the collector is reported by the call after its last events.
            events.send_pending(channel)?;
        }
        Ok(())
    }

    /// Returns the watcher's id. The id is random, so that it names no watcher after a restart.
    pub(super) fn create(&self, user: &Identity, watch: Watch) -> Result<u64> {
        let watcher = self.start(user, &watch)?;
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let id = u64::from_ne_bytes(random);
        self.polled().insert(id, PolledWatcher { watcher, polled_at: Instant::now() });
        Ok(id)
    }

    pub(super) fn send_events(&self, id: u64, channel: &mut BlockingChannel) -> Result<()> {
        let events = {
            let mut watchers = self.polled();
            let polled = watchers.get_mut(&id).ok_or_else(no_such_watcher)?;
            polled.polled_at = Instant::now();
            polled.watcher.events.clone()
        };
        events.send_pending(channel)
    }

    pub(super) fn remove(&self, id: u64) -> Result<()> {
        self.polled().remove(&id).ok_or_else(no_such_watcher)?;
        Ok(())
    }

    fn start(&self, user: &Identity, watch: &Watch) -> Result<Watcher> {
        if WATCH_PERMITS.available_permits() == 0 {
            self.polled().retain(|_, polled| polled.polled_at.elapsed() < ABANDONED_AFTER);
        }
        let Ok(permit) = WATCH_PERMITS.try_acquire() else {
            bail!(
                RefusalKind::LimitReached.because(format!("The sandbox already has {WATCH_LIMIT} watches."))
            )
        };
        let collector = EventCollector::open(user.absolute_path(&watch.path), watch)?;
        let notifications = AsyncFile::new(collector.notifications()?)?;
        let events = Arc::new(Events { collector: Mutex::new(collector), collected: Notify::new() });
        let collecting = tokio::spawn(events.clone().collect_for_ever(notifications));
        Ok(Watcher { events, _collecting: AbortOnDropHandle::new(collecting), _permit: permit })
    }

    fn polled(&self) -> MutexGuard<'_, HashMap<u64, PolledWatcher>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn no_such_watcher() -> Refused {
    RefusalKind::NotFound.because("No such watcher. A watcher ends when its sandbox restarts.")
}
