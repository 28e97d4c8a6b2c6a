//! The MCP server at `/mcp`. Each tool call becomes a request to the API's own routes, with the caller's
//! token. There are no sessions, so any API process can serve any call.

mod catalog;
mod results;
mod tools;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::routing::{MethodRouter, any};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;
use tower_service::Service;

use self::tools::Tool;
use crate::fairness;
use crate::http::auth::Caller;
use crate::state::Api;

const REQUEST_LIMIT: usize = 8 << 20;
/// How long a tool waits for its Run or its job. MCP clients time out after a minute.
const WAIT_SECONDS: u32 = 50;

const INSTRUCTIONS: &str = "berm runs Linux sandboxes of two kinds. An App (app_…) is a Git workspace in \
    /app, which you can edit, preview and deploy. An Environment (env_…) is a whole root filesystem, with \
    the project in /workspace. A command in an Environment is called a Run. berm checkpoints an Environment \
    after each Run, and you can fork the Environment or roll it back. File paths are relative to /app or \
    /workspace. If a call's response is lost, repeat the call with the same idempotency_key: the work is not \
    done twice.";

#[derive(Clone)]
struct Server {
    routes: Router,
    tools: Arc<[Tool]>,
}

/// `document` is the OpenAPI document for `routes`.
pub fn route(routes: Router, document: &Value) -> anyhow::Result<MethodRouter<Api>> {
    let server = Server { routes, tools: tools::all(document)?.into() };
    // A web page cannot make a browser send the token, so any `Host` and `Origin` are safe.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(REQUEST_LIMIT);
    let service = StreamableHttpService::new(
        move || Ok(server.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    Ok(any(async move |_: Caller, request: Request| {
        // The tool's own request takes a slot.
        fairness::release_slot();
        service.handle(request).await.map(Body::new)
    }))
}

impl Server {
    /// Sends a request to the API's routes, with the caller's `Authorization` header.
    async fn send(&self, caller: &Parts, mut request: Request) -> anyhow::Result<CallToolResult> {
        request
            .headers_mut()
            .extend(caller.headers.get(AUTHORIZATION).map(|token| (AUTHORIZATION, token.clone())));
        let Ok(response) = self.routes.clone().call(request).await;
        results::from_response(response).await
    }

    async fn call(
        &self,
        caller: &Parts,
        tool: &Tool,
        call: CallToolRequestParams,
    ) -> anyhow::Result<CallToolResult> {
        let result = self.send(caller, tool.request(call.arguments.unwrap_or_default())?).await?;
        let name = &*tool.definition.name;
        if name == "create_run" {
            self.wait_for(caller, "/v1/runs", result).await
        } else if catalog::SLOW_JOBS.contains(&name) {
            self.wait_for(caller, "/v1/jobs", result).await.map(results::unwrap_ended_job)
        } else {
            Ok(result)
        }
    }

    /// Waits for the Run or the job in `accepted`. The caller must get its id even if the wait fails.
    async fn wait_for(
        &self,
        caller: &Parts,
        route: &str,
        accepted: CallToolResult,
    ) -> anyhow::Result<CallToolResult> {
        let Some(id) = accepted.structured_content.as_ref().and_then(|body| body["id"].as_str()) else {
            return Ok(accepted);
        };
        let wait = Request::get(format!("{route}/{id}?wait={WAIT_SECONDS}")).body(Body::empty())?;
        let waited = self.send(caller, wait).await.ok();
        Ok(waited.filter(|waited| waited.is_error != Some(true)).unwrap_or(accepted))
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("berm", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.iter().map(|tool| tool.definition.clone()).collect()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = self.tools.iter().find(|tool| tool.definition.name == call.name);
        let tool =
            tool.ok_or_else(|| ErrorData::invalid_params(format!("No such tool: {:.100}", call.name), None))?;
        let caller = context
            .extensions
            .get()
            .ok_or_else(|| ErrorData::internal_error("The call came without HTTP.", None))?;
        let to_error_result =
            |error: anyhow::Error| CallToolResult::error(vec![ContentBlock::text(error.to_string())]);
        Ok(self.call(caller, tool, call).await.unwrap_or_else(to_error_result).into())
    }
}
