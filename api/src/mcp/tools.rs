//! The tools. Each takes its arguments from an operation of the OpenAPI document, so that the two
//! cannot differ.

use anyhow::{Context, Result, bail, ensure};
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use berm_types::id::random_text;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{JsonObject, ToolAnnotations};
use serde_json::{Value, json};

use crate::http::idempotency::KEY_HEADER;

const KEY: &str = "idempotency_key";

const APP: &str = "An App's id.";
const ENVIRONMENT: &str = "An Environment's id.";
const SANDBOX: &str = "The id of an App or an Environment.";
const RUN: &str = "A Run's id.";

/// A tool's name, its operation, what its `id` is, and its description. For a [`SANDBOX`] the operation
/// is the App's.
const TOOLS: &[(&str, &str, &str, &str)] = &[
    ("list_files", "list_app_files", SANDBOX, "List files, less those that Git ignores."),
    (
        "search_files",
        "list_app_files",
        SANDBOX,
        "Find the lines that have the text `content` or match the expression `pattern`.",
    ),
    ("read_file", "read_app_file", SANDBOX, "Read a text file of up to 1 MiB, or some lines of any."),
    ("write_file", "write_app_file", SANDBOX, "Create or replace a file, and make its folders."),
    ("delete_file", "delete_app_file", SANDBOX, "Delete a file."),
    ("list_apps", "list_apps", "", "List Apps."),
    ("create_app", "create_app", "", "Create an App."),
    ("delete_app", "delete_app", APP, "Delete an App with all its files and commits."),
    ("run_command", "run_command", APP, "Run a Bash command in an App, and return its exit code and output."),
    ("inspect_git", "inspect_git", APP, "Show an App's uncommitted changes, or its history."),
    ("create_commit", "create_commit", APP, "Commit all of an App's changes, and back them up."),
    ("list_commits", "list_commits", APP, "List an App's commits, newest first."),
    (
        "restore_commit",
        "restore_commit",
        APP,
        "Commit any unsaved work, then make an App's files those of a commit.",
    ),
    ("list_environments", "list_environments", "", "List Environments."),
    ("create_environment", "create_environment", "", "Create an Environment. It takes Runs at once."),
    (
        "delete_environment",
        "delete_environment",
        ENVIRONMENT,
        "Delete an Environment with its Runs and checkpoints. Its forks stay.",
    ),
    (
        "create_run",
        "create_run",
        ENVIRONMENT,
        "Run a Bash command as root in an Environment, and return its exit code, output, changed files and checkpoint. If it is still `queued` or `running` after 50 s, it goes on: follow it with get_run.",
    ),
    ("list_runs", "list_runs", ENVIRONMENT, "List an Environment's Runs, newest first."),
    ("get_run", "get_run", RUN, "Read a Run, or wait for it to end."),
    (
        "get_run_output",
        "get_run_output",
        RUN,
        "Read a Run's output past the 64 KiB that the Run itself has: 32 KiB from `offset`, and the last 32 KiB.",
    ),
    ("get_run_diff", "get_run_diff", RUN, "Read what a Run changed in /workspace, as a patch."),
    ("cancel_run", "cancel_run", RUN, "Cancel a Run."),
    (
        "create_checkpoint",
        "create_checkpoint",
        ENVIRONMENT,
        "Save an Environment's files as a checkpoint. One with a name never expires.",
    ),
    (
        "list_checkpoints",
        "list_checkpoints",
        ENVIRONMENT,
        "List an Environment's checkpoints, newest first. The id of each is a snapshotId.",
    ),
    (
        "roll_back",
        "roll_back",
        ENVIRONMENT,
        "Checkpoint an Environment, end its processes, and go back to an earlier checkpoint.",
    ),
    (
        "fork_environment",
        "fork_environment",
        ENVIRONMENT,
        "Make a new Environment from the current files of another, or from one of its checkpoints.",
    ),
    (
        "get_job",
        "get_job",
        "A job's id.",
        "Read a job, or wait for it to end. An error names the job of a call that took too long.",
    ),
];

/// Parameters that a tool does not offer.
const HIDDEN: &[[&str; 2]] =
    &[["list_files", "content"], ["list_files", "pattern"], ["get_run_output", "follow"]];

pub struct Tool {
    pub listed: rmcp::model::Tool,
    method: String,
    route: String,
    query: Vec<String>,
    takes_either: bool,
}

pub fn all(document: &Value) -> Result<Vec<Tool>> {
    TOOLS.iter().map(|tool| Tool::new(document, *tool)).collect()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// The schema with each reference replaced by what it leads to.
fn inlined(document: &Value, schema: &Value) -> Value {
    match schema {
        Value::Array(items) => items.iter().map(|item| inlined(document, item)).collect(),
        Value::Object(own) => {
            let target = own.get("$ref").and_then(|to| document.pointer(to.as_str()?.strip_prefix('#')?));
            let all = target.into_iter().flat_map(fields).chain(own).filter(|(name, _)| *name != "$ref");
            all.map(|(name, value)| (name, inlined(document, value))).collect()
        }
        other => other.clone(),
    }
}

impl Tool {
    fn new(
        document: &Value,
        (name, operation, id, description): (&'static str, &str, &str, &'static str),
    ) -> Result<Self> {
        let (route, (method, operation)) = fields(&document["paths"])
            .find_map(|(route, item)| {
                Some((route, fields(item).find(|(_, it)| it["operationId"] == operation)?))
            })
            .with_context(|| format!("the tool {name} has no operation"))?;
        let body = inlined(document, &operation["requestBody"]["content"]["application/json"]["schema"]);
        let (mut properties, mut required, mut query) = (json!({}), Vec::new(), Vec::new());
        for parameter in
            operation["parameters"].as_array().into_iter().flatten().filter(|it| it["in"] != "header")
        {
            let field = parameter["name"].as_str().context("a parameter has no name")?;
            if HIDDEN.contains(&[name, field]) {
                continue;
            }
            properties[field] = inlined(document, &parameter["schema"]);
            if let Some(text) = if field == "id" { Some(id) } else { parameter["description"].as_str() } {
                properties[field]["description"] = text.into();
            }
            if parameter["in"] == "path" { required.push(json!(field)) } else { query.push(field.into()) }
        }
        fields(&body["properties"]).for_each(|(field, schema)| properties[field] = schema.clone());
        required.extend(body["required"].as_array().into_iter().flatten().cloned());
        if method != "get" {
            properties[KEY] = json!({ "type": "string", "description": "A call that is repeated with the same key has no second effect." });
        }
        let schema = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
        let listed = rmcp::model::Tool::new(name, description, serde_json::from_value::<JsonObject>(schema)?);
        Ok(Self {
            listed: listed.annotate(ToolAnnotations::new().read_only(method == "get")),
            method: method.to_uppercase(),
            route: route.clone(),
            query,
            takes_either: id == SANDBOX,
        })
    }

    /// What is no parameter goes into the body. The route judges both.
    pub fn request(&self, mut arguments: JsonObject) -> Result<Request> {
        arguments.retain(|_, value| !value.is_null());
        let known = self.listed.input_schema.get("properties");
        for name in arguments.keys() {
            ensure!(
                known.is_some_and(|known| known.get(name).is_some()),
                "`{name:.100}` is no argument of this tool."
            );
        }
        let mut path = match arguments.get("id").and_then(Value::as_str) {
            Some(id) if self.takes_either && id.starts_with("env_") => {
                self.route.replace("/api/apps", "/v1/environments")
            }
            Some(id) if self.takes_either && !id.starts_with("app_") => {
                bail!("`id` must be an id: `app_…` or `env_…`.")
            }
            _ => self.route.clone(),
        };
        for name in ["id", "path"].into_iter().filter(|name| self.route.contains(&format!("{{{name}}}"))) {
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
        let key = take_text(&mut arguments, KEY)?.unwrap_or_else(|| random_text(32));
        Request::builder()
            .method(&*self.method)
            .uri(format!("{path}?{}", query.finish()))
            .header(KEY_HEADER, key)
            .header(CONTENT_TYPE, "application/json")
            .body(Body::from(Value::from(arguments).to_string()))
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
        Some(_) => bail!("`{name}` must be a string that is not empty."),
    }
}
