use axum::response::Response;
use berm_core::workflows::work::{Script, Work};
use berm_types::apps::{Command, NewCommand};
use berm_types::id::{AppId, CommandId};
use utoipa_axum::routes;

use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::Id;
use crate::http::reply::Result;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(run_command))
}

impl Check for NewCommand {
    fn check(&self) -> Checked {
        check::length("command", &self.command, 1..=8192)?;
        check::within("timeout_seconds", self.timeout_seconds, 1..=120)
    }
}

/// Run a command, at most once
#[utoipa::path(
    post, path = "/api/apps/{id}/commands", tag = "Apps", request_body = NewCommand,
    responses((status = 200, body = Command))
)]
async fn run_command(Id(id): Id<AppId>, request: Mutation<NewCommand>) -> Result<Response> {
    let script = Script {
        user: None,
        command: request.body.command.clone(),
        env: Default::default(),
        cwd: None,
        timeout_seconds: request.body.timeout_seconds.unwrap_or(60).try_into()?,
    };
    request.submit(id.as_str(), Work::Command { id: CommandId::random(), script }).await
}
