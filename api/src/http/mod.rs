//! What every route shares: authentication, reading input, errors and idempotency.

pub mod auth;
pub mod body;
pub mod check;
pub mod connect;
pub mod idempotency;
pub mod input;
pub mod parse_errors;
pub mod path;
pub mod reply;
pub mod revocation;
pub mod server;
pub mod surface;
pub mod websocket;
