//! Distinguishes errors that end a guest from errors that only fail a job.

use anyhow::Result;
use berm_types::failure::{Code, Failure};

use crate::agent::GuestLost;
use crate::disk::VolumeDamaged;
use crate::fenced_db::Fenced;

/// Whether the sandbox is no longer this worker's.
pub fn is_fenced(error: &anyhow::Error) -> bool {
    error.is::<Fenced>()
}

/// Whether the guest must end.
pub fn is_fatal(error: &anyhow::Error) -> bool {
    is_fenced(error) || error.is::<GuestLost>() || error.is::<VolumeDamaged>()
}

/// Keeps a fatal error in the outer result, and turns any other into a [`Failure`] for the client.
/// An error that is no `Failure` yet gets `code`.
pub fn catch_failure<T>(code: Code, result: Result<T>) -> Result<Result<T, Failure>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(error) if is_fatal(&error) => Err(error),
        Err(error) => Ok(Err(error.downcast().unwrap_or_else(|error| Failure::new(code, error)))),
    }
}
