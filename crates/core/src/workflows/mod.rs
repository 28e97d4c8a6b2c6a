//! Steps that span the engine, Apps and Environments.

pub mod recovery;
