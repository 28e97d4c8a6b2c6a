//! Completes the OpenAPI document with what holds for every route.

use axum::http::StatusCode;
use berm_types::envelopes::{ApiError, Data, V1Error};
use berm_types::jobs::Job;
use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn, PathItem};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, Required, ResponseBuilder};
use utoipa::{OpenApi, PartialSchema, ToSchema};

use crate::http::reply;

#[derive(OpenApi)]
#[openapi(
    info(title = "berm", description = "Self-hosted sandboxes that can be checkpointed and forked."),
    components(schemas(ApiError, V1Error, Data<Job>))
)]
pub struct Base;

/// Bytes as they are.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(());

pub fn complete(mut document: utoipa::openapi::OpenApi) -> utoipa::openapi::OpenApi {
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let paths = std::mem::take(&mut document.paths.paths).into_iter();
    document.paths.paths = paths.map(|(path, item)| (path.replace("{*", "{"), item)).collect();
    document.paths.paths.values_mut().flat_map(operations).for_each(describe_responses);
    let guarded = |path: &str| reply::is_app_surface(path) || path.starts_with("/v1/");
    for (path, item) in document.paths.paths.iter_mut().filter(|(path, _)| guarded(path)) {
        for operation in
            [&mut item.post, &mut item.put, &mut item.patch, &mut item.delete].into_iter().flatten()
        {
            mutation(path, operation);
        }
        for operation in operations(item) {
            for name in path.rsplit('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}')) {
                let parameter = ParameterBuilder::new()
                    .name(name)
                    .parameter_in(ParameterIn::Path)
                    .required(Required::True);
                operation
                    .parameters
                    .get_or_insert_default()
                    .insert(0, parameter.schema(Some(String::schema())).build().into());
            }
            operation.security = Some(vec![SecurityRequirement::new("token", Vec::<String>::new())]);
            let error = if reply::is_app_surface(path) { "ApiError" } else { "V1Error" };
            respond(operation, "default", "An error.", error);
        }
    }
    document
}

fn operations(item: &mut PathItem) -> impl Iterator<Item = &mut Operation> {
    [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete].into_iter().flatten()
}

/// OpenAPI 3.1 requires a description of each.
fn describe_responses(operation: &mut Operation) {
    for (status, response) in &mut operation.responses.responses {
        if let (RefOr::T(response), Ok(status)) = (response, status.parse::<StatusCode>())
            && response.description.is_empty()
        {
            response.description = status.canonical_reason().unwrap_or_default().into();
        }
    }
}

fn mutation(path: &str, operation: &mut Operation) {
    let key_required = path.ends_with("/runs") || path.ends_with("/forks");
    header(
        operation,
        "Idempotency-Key",
        key_required,
        "A retry with the same key and request has no second effect.",
    );
    let ends = [
        "/start",
        "/stop",
        "/commands",
        "/commits",
        "/restore",
        "/preview",
        "/deployments",
        "/runs",
        "/checkpoints",
        "/forks",
        "/rollbacks",
        "/archive",
        "/{path}",
    ];
    let names = ["create_environment", "delete_environment", "delete_app", "pull_image", "import_image"];
    if ends.iter().any(|end| path.ends_with(end))
        || names.contains(&operation.operation_id.as_deref().unwrap_or_default())
    {
        header(operation, "Prefer", false, "With `respond-async`, the answer is 202 and the job, at once.");
        respond(operation, "202", "The job, if `Prefer: respond-async` was sent.", "Data_Job");
    }
}

fn header(operation: &mut Operation, name: &str, required: bool, description: &str) {
    let parameter = ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Header)
        .required(if required { Required::True } else { Required::False })
        .description(Some(description))
        .schema(Some(String::schema()));
    operation.parameters.get_or_insert_default().push(parameter.build().into());
}

fn respond(operation: &mut Operation, status: &str, description: &str, schema: &str) {
    let content = Content::new(Some(Ref::from_schema_name(schema)));
    let response = ResponseBuilder::new().description(description).content("application/json", content);
    operation.responses.responses.entry(status.into()).or_insert(response.build().into());
}
