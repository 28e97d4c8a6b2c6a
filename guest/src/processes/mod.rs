//! Runs processes. Every command, Run, terminal, App server and spawned process is a [`Process`]. The
//! [`ProcessTable`] holds those that outlive the request that started them.

mod attachment;
mod monitor;
mod output;
mod process;
mod streams;
mod table;

pub use self::output::{BothStreams, OutputReader, Retention};
pub use self::process::{Launch, Process};
pub use self::streams::{Streams, open_pipe};
pub use self::table::{ProcessTable, TERMINATION_GRACE};
