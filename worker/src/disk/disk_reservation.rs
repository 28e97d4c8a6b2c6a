//! Disk space that is promised to writes under way, so that several cannot count on the same.

use anyhow::{Result, ensure};
use tokio::sync::watch;

#[derive(Default)]
pub struct Promises(watch::Sender<i64>);

/// Dropping it gives the space back.
pub struct Promise<'a>(&'a Promises, i64);

impl Promises {
    /// Waits only for as long as it is other promises that may be in the way.
    pub async fn make(&self, mib: i64, spare_mib: impl Fn() -> i64) -> Result<Promise<'_>> {
        let mut changes = self.0.subscribe();
        loop {
            let mut others = 0;
            let fits = self.0.send_if_modified(|promised| {
                others = *promised;
                (others + mib <= spare_mib()).then(|| *promised += mib).is_some()
            });
            if fits {
                return Ok(Promise(self, mib));
            }
            ensure!(others > 0, "the disk lacks {mib} MiB");
            changes.changed().await?;
        }
    }
}

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|promised| *promised -= self.1);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn space_is_promised_once_and_refused_when_it_is_really_gone() {
        let (promises, spare) = (Promises::default(), Cell::new(10));
        let make = |mib| promises.make(mib, || spare.get());
        let first = [4, 4].map(|mib| make(mib).now_or_never().unwrap().unwrap());
        let (mut small, mut large) = (pin!(make(4)), pin!(make(7)));
        assert!((&mut small).now_or_never().is_none() && (&mut large).now_or_never().is_none());

        spare.set(6);
        drop(first);
        drop(small.now_or_never().unwrap().unwrap());
        assert_eq!(large.now_or_never().unwrap().err().unwrap().to_string(), "the disk lacks 7 MiB");
    }
}
