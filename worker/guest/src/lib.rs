//! What the worker and the guest agent share: the wire protocol, and the steps on a volume and
//! a network that the agent takes in a MicroVM and the worker takes for a container.

pub mod files;
pub mod gate;
pub mod link;
pub mod masking;
pub mod paths;
pub mod protocol;
pub mod sys;
pub mod tarballs;
pub mod touches;
pub mod volume;
