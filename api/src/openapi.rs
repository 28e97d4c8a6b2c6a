//! Adds what routes have in common to the OpenAPI document: authentication, path parameters, shared headers
//! and error responses.

use axum::http::StatusCode;
use berm_types::envelopes::{ApiError, Data, V1Error};
use berm_types::jobs::Job;
use utoipa::openapi::path::{Operation, Parameter, ParameterBuilder, ParameterIn, PathItem};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, Required, ResponseBuilder};
use utoipa::{OpenApi, PartialSchema, ToSchema};

use crate::http::surface::Surface;

/// The document before any route is added.
#[derive(OpenApi)]
#[openapi(
    info(title = "berm", description = "Self-hosted sandboxes that can be checkpointed and forked."),
    components(schemas(ApiError, V1Error, Data<Job>))
)]
pub struct BaseDocument;

/// Raw bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(());

pub fn complete(mut document: utoipa::openapi::OpenApi) -> utoipa::openapi::OpenApi {
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));

    // axum writes a wildcard as `{*path}`, and OpenAPI as `{path}`.
    let paths = std::mem::take(&mut document.paths.paths).into_iter();
    document.paths.paths = paths.map(|(path, item)| (path.replace("{*", "{"), item)).collect();

    for (path, item) in &mut document.paths.paths {
        operations(item).for_each(describe_responses);
        let is_for_apps = Surface::of(path) == Surface::Apps;
        let needs_token = is_for_apps || path.starts_with("/v1/");
        if !needs_token {
            continue;
        }
        let mutations = [&mut item.post, &mut item.put, &mut item.patch, &mut item.delete];
        for operation in mutations.into_iter().flatten() {
            describe_mutation(path, operation);
        }
        let error_schema = if is_for_apps { "ApiError" } else { "V1Error" };
        for operation in operations(item) {
            add_path_parameters(path, operation);
            operation.security = Some(vec![SecurityRequirement::new("token", Vec::<String>::new())]);
            add_response(operation, "default", "An error.", error_schema);
        }
    }
    document
}

/// Adds each parameter of the path that the route does not declare itself, as a string. These go before all
/// others, in the order in which the path has them.
fn add_path_parameters(path: &str, operation: &mut Operation) {
    let parameters = operation.parameters.get_or_insert_default();
    for name in path.rsplit('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}')) {
        if parameters.iter().any(|declared| is_path_parameter(declared, name)) {
            continue;
        }
        let parameter = ParameterBuilder::new()
            .name(name)
            .parameter_in(ParameterIn::Path)
            .required(Required::True)
            .schema(Some(String::schema()));
        parameters.insert(0, parameter.build().into());
    }
}

fn is_path_parameter(parameter: &RefOr<Parameter>, name: &str) -> bool {
    matches!(parameter, RefOr::T(parameter) if parameter.name == name && parameter.parameter_in == ParameterIn::Path)
}

fn operations(item: &mut PathItem) -> impl Iterator<Item = &mut Operation> {
    [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete].into_iter().flatten()
}

/// Fills in empty response descriptions, which OpenAPI 3.1 does not allow.
fn describe_responses(operation: &mut Operation) {
    for (status, response) in &mut operation.responses.responses {
        if let (RefOr::T(response), Ok(status)) = (response, status.parse::<StatusCode>())
            && response.description.is_empty()
        {
            response.description = status.canonical_reason().unwrap_or_default().into();
        }
    }
}

/// Adds `Idempotency-Key`, and `Prefer` if the operation runs as a job.
fn describe_mutation(path: &str, operation: &mut Operation) {
    // A process's input and signals are not recorded, and uploading a context twice does no harm.
    if path.contains("/processes/") || path.contains("/build-contexts/") {
        return;
    }
    let key_required =
        if path.ends_with("/runs") || path.ends_with("/forks") { Required::True } else { Required::False };
    add_header(
        operation,
        "Idempotency-Key",
        key_required,
        "A retry with the same key and request has no second effect.",
    );
    let job_path_suffixes = [
        "/start",
        "/stop",
        "/commands",
        "/commits",
        "/restore",
        "/preview",
        "/deployments",
        "/runs",
        "/processes",
        "/checkpoints",
        "/forks",
        "/rollbacks",
        "/archive",
        "/{path}",
    ];
    let job_operation_ids = [
        "create_environment",
        "delete_environment",
        "delete_app",
        "pull_image",
        "import_image",
        "create_build",
    ];
    if job_path_suffixes.iter().any(|suffix| path.ends_with(suffix))
        || job_operation_ids.contains(&operation.operation_id.as_deref().unwrap_or_default())
    {
        add_header(
            operation,
            "Prefer",
            Required::False,
            "With `respond-async`, the request returns 202 with the job instead of waiting.",
        );
        add_response(operation, "202", "The job, if `Prefer: respond-async` was sent.", "Data_Job");
    }
}

fn add_header(operation: &mut Operation, name: &str, required: Required, description: &str) {
    let parameter = ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Header)
        .required(required)
        .description(Some(description))
        .schema(Some(String::schema()));
    operation.parameters.get_or_insert_default().push(parameter.build().into());
}

fn add_response(operation: &mut Operation, status: &str, description: &str, schema: &str) {
    let content = Content::new(Some(Ref::from_schema_name(schema)));
    let response = ResponseBuilder::new().description(description).content("application/json", content);
    operation.responses.responses.entry(status.into()).or_insert(response.build().into());
}
