//! Sandboxes in the forms that E2B's SDKs parse.

use axum::Json;
use axum::response::{IntoResponse, Response};
use berm_core::db::page::Page;
use berm_core::engine::sandboxes::State;
use berm_core::environments::e2b::{E2bSandbox, OnTimeout};
use serde_json::{Value, json};

use super::network;
use super::sandbox_tokens::TokenKind;
use crate::http::auth::Caller;
use crate::state::Api;

/// The SDKs turn features on by the version of E2B's agent. This version has all that they check for.
pub const AGENT_VERSION: &str = "0.6.4";

/// Where E2B's code interpreter listens. It runs any code that it is sent.
pub const INTERPRETER_PORT: u16 = 49999;

pub fn has_public_ports(api: &Api, sandbox: &E2bSandbox) -> bool {
    sandbox.is_public && api.settings.e2b_public_ports
}

/// The fields that every form has.
fn identity(api: &Api, sandbox: &E2bSandbox) -> Value {
    json!({
        "sandboxID": sandbox.id,
        "templateID": sandbox.template_id,
        "alias": sandbox.template_id,
        "clientID": "berm",
        "envdVersion": AGENT_VERSION,
        "domain": api.with_public_port(&api.settings.domain),
        "cpuCount": sandbox.cpus,
        "memoryMB": sandbox.memory_mib,
    })
}

/// What a client needs to use the sandbox. The caller's token must have a grant for it.
pub fn with_tokens(caller: &Caller, sandbox: &E2bSandbox) -> Value {
    let issue = |kind: TokenKind| kind.issuer(&caller.api).issue(&sandbox.id, &caller.token.id);
    // The code interpreter's port is never public, and its SDK sends no other token to it.
    let has_interpreter =
        sandbox.exposed_ports.as_ref().is_some_and(|ports| ports.contains(&INTERPRETER_PORT));
    let traffic_token =
        (has_interpreter || !has_public_ports(&caller.api, sandbox)).then(|| issue(TokenKind::Traffic));
    let tokens = json!({ "envdAccessToken": issue(TokenKind::Access), "trafficAccessToken": traffic_token });
    merged(identity(&caller.api, sandbox), tokens)
}

pub fn summary(api: &Api, sandbox: &E2bSandbox) -> Value {
    let state = json!({
        "state": if sandbox.is_paused() { "paused" } else { "running" },
        "startedAt": sandbox.started_at,
        "endAt": sandbox.paused_at.or(sandbox.ends_at),
        "expiresAt": sandbox.ends_at.filter(|_| sandbox.is_paused()),
        "pausedRetentionSeconds": sandbox.retention_seconds,
        "diskSizeMB": sandbox.disk_mib,
        "metadata": sandbox.metadata,
    });
    merged(identity(api, sandbox), state)
}

pub fn detail(api: &Api, sandbox: &E2bSandbox) -> Value {
    let on_timeout = if sandbox.on_timeout == OnTimeout::Kill { "kill" } else { "pause" };
    let mut settings = json!({
        "lifecycle": { "onTimeout": on_timeout, "autoResume": sandbox.auto_resume },
        "allowInternetAccess": !network::is_cut_off(sandbox),
        "network": network::describe(api, sandbox),
    });
    match sandbox.guest_state {
        State::Paused | State::Hibernated if sandbox.is_paused() => settings["pauseMode"] = "full".into(),
        State::Stopped | State::Failed if sandbox.is_paused() => settings["pauseMode"] = "filesystem".into(),
        _ => {}
    }
    merged(summary(api, sandbox), settings)
}

/// A list, with the cursor of the next page in a header.
pub fn page(page: Page<Value>) -> Response {
    (page.next.map(|cursor| [("x-next-token", cursor)]), Json(page.items)).into_response()
}

pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}
