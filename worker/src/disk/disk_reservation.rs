//! Reserves disk space for writes in progress, so that several writes cannot count on the same free space.

use anyhow::{Result, ensure};
use tokio::sync::watch;

#[derive(Default)]
pub struct Reservations {
    reserved_mib: watch::Sender<i64>,
}

/// Dropping a reservation releases its space.
pub struct Reservation<'a> {
    reservations: &'a Reservations,
    mib: i64,
}

impl Reservations {
    /// If the space is lacking, waits while other reservations exist, and then fails.
    pub async fn reserve(&self, mib: i64, spare_mib: impl Fn() -> i64) -> Result<Reservation<'_>> {
        let mut changes = self.reserved_mib.subscribe();
        loop {
            let mut reserved_by_others = 0;
            let is_reserved = self.reserved_mib.send_if_modified(|reserved| {
                reserved_by_others = *reserved;
                let fits = reserved_by_others + mib <= spare_mib();
                if fits {
                    *reserved += mib;
                }
                fits
            });
            if is_reserved {
                return Ok(Reservation { reservations: self, mib });
            }
            ensure!(reserved_by_others > 0, "the disk lacks {mib} MiB");
            changes.changed().await?;
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.reservations.reserved_mib.send_modify(|reserved| *reserved -= self.mib);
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
        let (reservations, spare) = (Reservations::default(), Cell::new(10));
        let reserve = |mib| reservations.reserve(mib, || spare.get());
        let first = [4, 4].map(|mib| reserve(mib).now_or_never().unwrap().unwrap());
        let (mut small, mut large) = (pin!(reserve(4)), pin!(reserve(7)));
        assert!((&mut small).now_or_never().is_none() && (&mut large).now_or_never().is_none());

        spare.set(6);
        drop(first);
        drop(small.now_or_never().unwrap().unwrap());
        assert_eq!(large.now_or_never().unwrap().err().unwrap().to_string(), "the disk lacks 7 MiB");
    }
}
