//! The services and hosts that operators really have.

mod mirrors;
mod postgres;
mod proxy;
mod store;
mod systemd;
