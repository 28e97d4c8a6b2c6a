//! Builds each tool's input schema from its OpenAPI operation, so that the two cannot differ, and turns a
//! tool call into an HTTP request.

use anyhow::{Context, Result, bail, ensure};
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use berm_types::id::random_text;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{JsonObject, ToolAnnotations};
use serde_json::{Value, json};

use super::catalog::{HIDDEN, SANDBOX, SLOW_JOBS, TOOLS, ToolSpec};
use crate::http::idempotency::KEY_HEADER;

const KEY_ARGUMENT: &str = "idempotency_key";
/// The body, for a route that takes bytes and no JSON.
const TEXT_ARGUMENT: &str = "text";

pub struct Tool {
    /// What `tools/list` returns for this tool.
    pub definition: rmcp::model::Tool,
    method: String,
    route: String,
    /// The arguments that go into the route.
    path_parameters: Vec<String>,
    /// The arguments that go into the query string.
    query: Vec<String>,
    /// Whether `id` may be an Environment's as well as an App's.
    accepts_environment_id: bool,
}

pub fn all(document: &Value) -> Result<Vec<Tool>> {
    TOOLS.iter().map(|tool| Tool::new(document, tool)).collect()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// Returns the schema with each `$ref` replaced by its target.
fn inline_refs(document: &Value, schema: &Value) -> Value {
    match schema {
        Value::Array(items) => items.iter().map(|item| inline_refs(document, item)).collect(),
        Value::Object(own) => {
            let target = own.get("$ref").and_then(|to| document.pointer(to.as_str()?.strip_prefix('#')?));
            let all = target.into_iter().flat_map(fields).chain(own).filter(|(name, _)| *name != "$ref");
            all.map(|(name, value)| (name, inline_refs(document, value))).collect()
        }
        other => other.clone(),
    }
}

impl Tool {
    fn new(document: &Value, spec: &ToolSpec) -> Result<Self> {
        let ToolSpec { name, operation_id, id_description, description } = *spec;
        let (route, (method, operation)) = fields(&document["paths"])
            .find_map(|(route, item)| {
                Some((route, fields(item).find(|(_, operation)| operation["operationId"] == operation_id)?))
            })
            .with_context(|| format!("the tool {name} has no operation"))?;
        let body = inline_refs(document, &operation["requestBody"]["content"]["application/json"]["schema"]);
        let mut properties = json!({});
        let mut required = Vec::new();
        let mut path_parameters = Vec::new();
        let mut query = Vec::new();
        let parameters = operation["parameters"].as_array().into_iter().flatten();
        for parameter in parameters.filter(|parameter| parameter["in"] != "header") {
            let field = parameter["name"].as_str().context("a parameter has no name")?;
            if HIDDEN.contains(&[name, field]) {
                continue;
            }
            properties[field] = inline_refs(document, &parameter["schema"]);
            let field_description =
                if field == "id" { Some(id_description) } else { parameter["description"].as_str() };
            if let Some(text) = field_description {
                properties[field]["description"] = text.into();
            }
            if parameter["in"] == "path" || parameter["required"] == true {
                required.push(json!(field));
            }
            if parameter["in"] == "path" {
                path_parameters.push(field.into())
            } else {
                query.push(field.into())
            }
        }
        for (field, schema) in fields(&body["properties"]) {
            properties[field] = schema.clone();
        }
        required.extend(body["required"].as_array().into_iter().flatten().cloned());
        if body.is_null() && operation.get("requestBody").is_some() {
            properties[TEXT_ARGUMENT] = json!({ "type": "string" });
        }
        let parameters = operation["parameters"].as_array();
        if parameters.into_iter().flatten().any(|parameter| parameter["name"] == "Idempotency-Key") {
            properties[KEY_ARGUMENT] = json!({ "type": "string", "description": "A call that is repeated with the same key has no second effect." });
        }
        let schema = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
        let definition =
            rmcp::model::Tool::new(name, description, serde_json::from_value::<JsonObject>(schema)?);
        Ok(Self {
            definition: definition.annotate(ToolAnnotations::new().read_only(method == "get")),
            method: method.to_uppercase(),
            route: route.clone(),
            path_parameters,
            query,
            accepts_environment_id: id_description == SANDBOX,
        })
    }

    /// Builds the HTTP request. Arguments that are not path or query parameters go into the body. The route
    /// validates all of them.
    pub fn request(&self, mut arguments: JsonObject) -> Result<Request> {
        arguments.retain(|_, value| !value.is_null());
        let known = self.definition.input_schema.get("properties");
        for name in arguments.keys() {
            ensure!(
                known.is_some_and(|known| known.get(name).is_some()),
                "`{name:.100}` is no argument of this tool."
            );
        }
        let mut path = match arguments.get("id").and_then(Value::as_str) {
            Some(id) if self.accepts_environment_id && id.starts_with("env_") => {
                self.route.replace("/api/apps", "/v1/environments")
            }
            Some(id) if self.accepts_environment_id && !id.starts_with("app_") => {
                bail!("`id` must be an id: `app_…` or `env_…`.")
            }
            _ => self.route.clone(),
        };
        for name in &self.path_parameters {
            let value = take_text(&mut arguments, name)?.with_context(|| format!("`{name}` is required."))?;
            path = path
                .replace(&format!("{{{name}}}"), &utf8_percent_encode(&value, NON_ALPHANUMERIC).to_string());
        }
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        for (name, value) in self.query.iter().filter_map(|name| arguments.remove_entry(name)) {
            for value in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
                query.append_pair(&name, &as_query_value(value));
            }
        }
        let key = take_text(&mut arguments, KEY_ARGUMENT)?.unwrap_or_else(|| random_text(32));
        let body = match known.and_then(|known| known.get(TEXT_ARGUMENT)) {
            Some(_) => arguments.get(TEXT_ARGUMENT).map(as_query_value).unwrap_or_default(),
            None => Value::from(arguments).to_string(),
        };
        let mut request = Request::builder().method(&*self.method).uri(format!("{path}?{}", query.finish()));
        if SLOW_JOBS.contains(&&*self.definition.name) {
            request = request.header("prefer", "respond-async");
        }
        request
            .header(KEY_HEADER, key)
            .header(CONTENT_TYPE, "application/json")
            .body(Body::from(body))
            .context("An argument is too long, or `idempotency_key` has a control character.")
    }
}

/// Many clients send a whole number as `5.0`, which a query must spell `5`.
fn as_query_value(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}

fn take_text(arguments: &mut JsonObject, name: &str) -> Result<Option<String>> {
    match arguments.remove(name) {
        None => Ok(None),
        Some(Value::String(text)) if !text.is_empty() => Ok(Some(text)),
        Some(number @ Value::Number(_)) => Ok(Some(as_query_value(&number))),
        Some(_) => bail!("`{name}` must be a string that is not empty."),
    }
}
