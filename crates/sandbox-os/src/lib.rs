//! Sets up a sandbox's volume and network. In a MicroVM the guest agent takes these steps. For a
//! container the worker takes them, because they need privileges on the host's kernel.

pub mod interceptor;
pub mod sys;
pub mod volume;
pub mod write_tracker;
