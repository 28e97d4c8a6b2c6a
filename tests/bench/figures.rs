//! Taking samples, and printing them.

use std::fmt;
use std::time::Instant;

/// Times `work`. Dropping its result is not timed.
pub fn milliseconds<T>(work: impl FnOnce() -> T) -> f64 {
    let began = Instant::now();
    let _result = work();
    began.elapsed().as_secs_f64() * 1000.0
}

/// Measurements, in ascending order.
#[derive(Clone)]
pub struct Samples(Vec<f64>);

impl Samples {
    /// By nearest rank, so that the p99 of fewer than 100 is the worst.
    fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent).div_ceil(100) - 1]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    pub fn p99(&self) -> f64 {
        self.percentile(99)
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(samples: I) -> Self {
        let mut samples = Vec::from_iter(samples);
        samples.sort_by(f64::total_cmp);
        Self(samples)
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let decimals: usize = if self.median() < 100.0 { 1 } else { 0 };
        write!(out, "{:.decimals$} ms (p99 {:.decimals$})", self.median(), self.p99())
    }
}

/// Returns the samples of each side. The sides take turns, after an uncounted round that fills the caches.
pub fn in_turns<const N: usize>(rounds: usize, sides: [&dyn Fn() -> f64; N]) -> [Samples; N] {
    for side in sides {
        side();
    }
    let mut samples: [Vec<f64>; N] = std::array::from_fn(|_| Vec::new());
    for _ in 0..rounds {
        for (side, taken) in sides.iter().zip(&mut samples) {
            taken.push(side());
        }
    }
    samples.map(Samples::from_iter)
}

pub fn medians<const N: usize>(sides: [&dyn Fn() -> f64; N]) -> [f64; N] {
    in_turns(9, sides).map(|samples| samples.median())
}

pub fn print_sooner(measure: &str, baseline: &str, [ours, theirs]: &[Samples; 2]) {
    let ratio = theirs.median() / ours.median();
    println!("  {measure}: {ours}; {baseline}: {theirs}; {ratio:.1}× sooner in {} rounds", ours.0.len());
}

pub fn print_as_long(measure: &str, baseline: &str, [ours, theirs]: &[Samples; 2]) {
    let ratio = ours.median() / theirs.median();
    println!("  {measure}: {ours}; {baseline}: {theirs}; {ratio:.2}× as long in {} rounds", ours.0.len());
}
