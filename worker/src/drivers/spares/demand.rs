//! Decides how many spare guests to keep of each image and size, from the recent starts.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use berm_core::engine::sandboxes::Profile;

use crate::drivers::GuestSpec;

const REMEMBERED_FOR: Duration = Duration::from_secs(600);
const REMEMBERED_STARTS: usize = 1000;
/// Starts this close together are one burst, during which a spare cannot be replaced in time.
const BURST: Duration = Duration::from_secs(2);

/// How many spares to keep of one image and size.
#[derive(Debug, Clone, PartialEq)]
pub struct Wanted {
    pub guest_spec: GuestSpec,
    /// What the spares rehearse a start as. Any sandbox can take them.
    pub profile: Profile,
    pub count: usize,
}

struct Start {
    guest_spec: GuestSpec,
    profile: Profile,
    at: Instant,
}

/// The recent starts, newest first.
#[derive(Default)]
pub struct Demand(VecDeque<Start>);

impl Demand {
    pub fn note_start(&mut self, guest_spec: &GuestSpec, profile: Profile, at: Instant) {
        self.0.push_front(Start { guest_spec: guest_spec.clone(), profile, at });
        self.0.truncate(REMEMBERED_STARTS);
    }

    /// Raises `wanted` to each spec's largest recent burst, by at most `budget` spares in all. The spec that was
    /// started last is served first.
    pub fn raise(&self, mut wanted: Vec<Wanted>, mut budget: usize, now: Instant) -> Vec<Wanted> {
        let recent: Vec<_> = self.0.iter().take_while(|start| now - start.at < REMEMBERED_FOR).collect();
        for (position, last) in recent.iter().enumerate() {
            let burst = recent[position..].iter().take_while(|start| last.at - start.at < BURST);
            let size = burst.filter(|start| start.guest_spec == last.guest_spec).count();
            let known = wanted.iter_mut().find(|wanted| wanted.guest_spec == last.guest_spec);
            let added = budget.min(size.saturating_sub(known.as_ref().map_or(0, |known| known.count)));
            budget -= added;
            match known {
                Some(known) => known.count += added,
                None if added == 0 => {}
                None => wanted.push(Wanted {
                    guest_spec: last.guest_spec.clone(),
                    profile: last.profile,
                    count: added,
                }),
            }
        }
        wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spares_follow_the_largest_recent_burst_within_the_budget() {
        let profile = Profile::Environment;
        let spec = |image: &str| GuestSpec { image: image.into(), resources: profile.default_resources() };
        let origin = Instant::now();
        let after = |seconds| origin + Duration::from_secs(seconds);
        let mut demand = Demand::default();
        for (image, second) in
            [("default", 0), ("default", 0), ("default", 1), ("default", 9), ("own", 300), ("own", 301)]
        {
            demand.note_start(&spec(image), profile, after(second));
        }
        let counts = |budget, second| -> Vec<_> {
            let defaults = vec![Wanted { guest_spec: spec("default"), profile, count: 1 }];
            demand.raise(defaults, budget, after(second)).iter().map(|wanted| wanted.count).collect()
        };
        assert_eq!(counts(8, 400), [3, 2]);
        assert_eq!(counts(3, 400), [2, 2]);
        assert_eq!(counts(0, 400), [1]);
        assert_eq!(counts(8, 700), [1, 2]);
        assert_eq!(counts(8, 1000), [1]);
    }
}
