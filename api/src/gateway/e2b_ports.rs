//! The ports of E2B sandboxes. They differ from other Environments' ports in who may visit them, in whether a
//! visitor wakes the sandbox, and in the form of errors.

use std::net::SocketAddr;

use axum::Json;
use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, HOST};
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berm_core::accounts::tokens;
use berm_core::environments::e2b::{self, E2bSandbox};
use berm_core::environments::ports::PortLabel;
use berm_types::failure::{Code, Failure};
use berm_types::id::TokenId;

use super::access::{self, Admission, PrivateSite};
use crate::e2b::sandbox_tokens::TokenKind;
use crate::e2b::{ID_HEADER, lifecycle, views};
use crate::http::reply::{self, Result};
use crate::http::revocation::Revocation;
use crate::http::surface::{Surface, e2b_error};
use crate::rpc::{self, Callee};
use crate::state::Api;

/// The port of E2B's own agent. The API answers in that agent's place.
pub const AGENT_PORT: u16 = 49983;
const PORT_HEADER: &str = "e2b-sandbox-port";

/// The port that E2B's routing headers name, unless it is the agent's.
pub fn label_in_headers(headers: &HeaderMap) -> Option<PortLabel> {
    let text = |name| headers.get(name)?.to_str().ok();
    let label = PortLabel { port: text(PORT_HEADER)?.parse().ok()?, host_id: text(ID_HEADER)?.into() };
    (label.port.get() != AGENT_PORT).then_some(label)
}

/// Serves the host name of a sandbox's agent. No other route of the API is reachable under that name.
pub async fn pass_to_agent_routes(label: &PortLabel, mut request: Request, next: Next) -> Response {
    match HeaderValue::from_str(&label.host_id) {
        Ok(id) if Surface::of(request.uri().path()).belongs_to_one_sandbox() => {
            request.headers_mut().insert(ID_HEADER, id);
            next.run(request).await
        }
        _ => error_response(Failure::not_found("route")),
    }
}

pub async fn proxy_by_headers(
    api: &Api,
    label: &PortLabel,
    host: &str,
    peer: SocketAddr,
    request: Request,
) -> Result<Response> {
    let found = e2b::find_in_any_account(&mut *api.pool.acquire().await?, &label.host_id).await?;
    let mut response = match found {
        Some(sandbox) => proxy(api, &sandbox, label, host, peer, request).await,
        None => error_response(rpc::not_running()),
    };
    // The URL is one of the API's own, so no cache may keep the sandbox's response for it.
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

pub async fn proxy(
    api: &Api,
    sandbox: &E2bSandbox,
    label: &PortLabel,
    host: &str,
    peer: SocketAddr,
    mut request: Request,
) -> Response {
    let proxying = async {
        let revocation = Revocation::default();
        match admit(api, sandbox, label, host, &mut request).await? {
            None => {}
            Some(Admission::Granted(token)) => revocation.watch(&api.pool, &token),
            Some(Admission::Redirected(redirect)) => return Ok(redirect),
        }
        lifecycle::resume_on_demand(api, sandbox).await?;
        let stream = rpc::connect_to_port(api, &Callee::of_e2b(sandbox), label.port).await?;

        super::set_forwarding_headers(api, host, peer, &mut request)?;
        if let Some(mask) = &sandbox.host_mask {
            request.headers_mut().insert(HOST, mask.replace("${PORT}", &label.port.to_string()).try_into()?);
        }
        super::forward(request, stream, revocation).await
    };
    proxying.await.unwrap_or_else(|error| {
        let failure = error.into_failure();
        error_response(match failure.code {
            // E2B's SDKs search the message for `port is not open`.
            Code::PortClosed => {
                Failure::new(Code::PortClosed, "The sandbox is running, but the port is not open.")
            }
            Code::NotFound => rpc::not_running(),
            _ => failure,
        })
    })
}

/// Returns `None` for a visitor of a public port who has no token.
async fn admit(
    api: &Api,
    sandbox: &E2bSandbox,
    label: &PortLabel,
    host: &str,
    request: &mut Request,
) -> Result<Option<Admission>> {
    let token = take_sandbox_tokens(api, &sandbox.id, request.headers_mut());
    if views::has_public_ports(api, sandbox) && label.port.get() != views::INTERPRETER_PORT {
        return Ok(None);
    }
    if let Some(token) = token
        && tokens::is_valid(&api.pool, &token).await?
    {
        return Ok(Some(Admission::Granted(token)));
    }
    let site = PrivateSite { name: &label.to_string(), advice: super::PORT_ADVICE };
    match access::admit(api, site, host, request).await.map_err(reply::Error::into_failure) {
        Err(failure) if failure.code == Code::Unauthenticated => {
            let message =
                "This port needs the sandbox's traffic token, in the header `E2B-Traffic-Access-Token`.";
            Err(Failure::new(Code::Forbidden, message).into())
        }
        admitted => Ok(Some(admitted?)),
    }
}

/// Removes the sandbox's own tokens, which its servers must not see. Returns the API token behind them.
fn take_sandbox_tokens(api: &Api, sandbox: &str, headers: &mut HeaderMap) -> Option<TokenId> {
    let mut found = None;
    for kind in [TokenKind::Access, TokenKind::Traffic] {
        if let Some(token) = kind.verify(api, sandbox, headers) {
            headers.remove(kind.header());
            found = Some(token);
        }
    }
    found
}

pub fn error_response(failure: Failure) -> Response {
    (reply::status_of(&failure), Json(e2b_error(&failure))).into_response()
}
