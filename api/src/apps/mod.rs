//! The `/api` routes, which serve Apps. Each resource has a file.

pub mod commands;
pub mod commits;
pub mod deployments;
pub mod files;
pub mod git;
pub mod logs;
pub mod previews;
pub mod resource;
pub mod secrets;
