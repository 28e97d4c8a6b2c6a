//! What each kind of job does to the database, from its acceptance to its end. This is the top layer: it
//! joins the engine's jobs with Apps and Environments.
//!
//! A job is accepted by [`submit`] with its [`work::Work`], and ended by [`finish`] with an
//! [`outcome::Outcome`]. The API reads it through [`reports`].

pub mod account_checks;
pub mod batches;
pub mod cancel;
pub mod deletion;
pub mod deploy;
pub mod e2b;
pub mod ending;
pub mod finish;
pub mod image_jobs;
pub mod key_setup;
pub mod outcome;
pub mod recovery;
pub mod reports;
pub mod runs;
pub mod submit;
pub mod work;
