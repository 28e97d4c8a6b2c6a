//! Building an image from a Dockerfile, and following a build.

use std::io::{Write, stderr, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berm_types::builds::{Build, BuildStatus, NewBuild, Registry};
use berm_types::failure::Code;
use berm_types::id::{BuildId, random_text};
use berm_types::images::{Image, ImageName};
use clap::{Args, Subcommand};
use reqwest::Method;

use super::api::{Api, EmptyBody};
use super::build_context::BuildInputs;
use super::errors::{describe, error_code};
use super::images::RegistryLogin;
use super::interrupt::InterruptHandler;
use super::printing::{Columns, note};
use super::reply::{Untyped, WithJson};
use super::sandboxes::Limit;
use super::size_options::SizeOptions;
use super::{Client, copying, recipes};

const COLUMNS: Columns = &[
    ("ID", "/id"),
    ("NAME", "/name"),
    ("STATUS", "/status"),
    ("CREATED", "/createdAt"),
    ("ERROR", "/error/message"),
];

#[derive(Args)]
pub struct BuildOptions {
    /// The name that new sandboxes use to select the image. `code-interpreter-v1`, `claude-code`, `codex` and
    /// `opencode` need no folder
    pub name: Option<ImageName>,
    /// The folder that the Dockerfile copies from
    folder: Option<PathBuf>,
    /// The Dockerfile, or `-` for standard input [default: `Dockerfile` in the folder]
    #[arg(long, short, requires = "folder")]
    file: Option<PathBuf>,
    /// The value of an ARG. Without `=VALUE`, the value is that of your own variable
    #[arg(long, value_name = "NAME=VALUE", requires = "name")]
    build_arg: Vec<String>,
    /// The stage to build [default: the last stage]
    #[arg(long, value_name = "STAGE", requires = "name")]
    target: Option<String>,
    /// Run every step, even if it is cached
    #[arg(long, requires = "name")]
    no_cache: bool,
    /// Print the build's id, and do not wait for its end
    #[arg(long, short, requires = "name")]
    detach: bool,
    #[command(flatten)]
    size: SizeOptions,
    /// The registry that --username, --password and --plain-http are for
    #[arg(long, env = "BERM_REGISTRY", value_name = "HOST")]
    registry: Option<String>,
    #[command(flatten)]
    login: RegistryLogin,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show an image, with its user, working folder and commands
    Show { name: ImageName },
    /// List builds
    Builds {
        #[command(flatten)]
        limit: Limit,
    },
    /// Print a build's log until the build ends. Exits with an error unless the build succeeded
    Logs { build: BuildId },
    /// Cancel a build
    Cancel { build: BuildId },
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<()> {
        match self {
            Self::Show { name } => printer.record(&api.get::<Untyped>(&format!("/v1/images/{name}")).await?),
            Self::Builds { limit } => limit.print_table(client, "/v1/builds", COLUMNS).await,
            Self::Logs { build } => follow(api, &build, stdout()).await,
            Self::Cancel { build } => {
                let build: WithJson<Build> =
                    api.post(&format!("/v1/builds/{build}/cancel"), &EmptyBody {}).await?;
                printer.confirm(&build, &format!("Its status is now {}.", build.status))
            }
        }
    }
}

impl BuildOptions {
    pub async fn run(self, Client { api, printer }: &Client) -> Result<()> {
        let name = self.name.clone().context("the image has no name")?;
        let inputs = match &self.folder {
            Some(folder) => BuildInputs::of_folder(folder, self.file.as_deref())?,
            None => recipes::inputs(name.as_str())?,
        };
        let request = self.request(name.clone(), &inputs);
        // The API checks this too, but only after the upload.
        berm_builds::dockerfile::parse(
            &request.dockerfile,
            &request.build_args.clone().unwrap_or_default(),
            self.target.as_deref(),
        )?;
        upload_context(api, inputs).await?;

        let interrupts = InterruptHandler::install_without_hangup()?;
        let build: WithJson<Build> = interrupts.submit(api.post("/v1/builds", &request)).await?;
        if self.detach {
            return printer.summary(&build, build.id.as_str());
        }
        let job = build.job_id.as_ref().context("the build has no job")?;
        interrupts.wait_or_cancel(api, job, follow(api, &build.id, stderr())).await?;
        let image: WithJson<Image> = api.get(&format!("/v1/images/{name}")).await?;
        printer.summary(&image, &image.digest)
    }

    fn request(&self, name: ImageName, inputs: &BuildInputs) -> NewBuild {
        let arguments = self.build_arg.iter().filter_map(|argument| match argument.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((argument.clone(), std::env::var(argument).ok()?)),
        });
        let RegistryLogin { username, password, plain_http } = &self.login;
        if self.registry.is_none() && (username.is_some() || *plain_http) {
            note(
                "berm: the registry's login and --plain-http are not used, because --registry names no registry",
            );
        }
        let registry = self.registry.clone().map(|host| Registry {
            host,
            username: username.clone(),
            password: password.clone(),
            plain_http: Some(*plain_http),
        });
        NewBuild {
            build_args: Some(inputs.arguments.clone().into_iter().chain(arguments).collect()),
            target: self.target.clone(),
            no_cache: Some(self.no_cache),
            resources: Some(self.size.wanted()),
            registries: Some(Vec::from_iter(registry)),
            ..default_request(name, inputs)
        }
    }
}

/// Builds an image from berm's own recipe, unless the account can already use an image of that name.
pub async fn build_recipe_if_missing(api: &Api, name: &str) -> Result<()> {
    match api.get::<Untyped>(&format!("/v1/images/{name}")).await {
        Err(error) if error_code(&error) == Some(Code::NotFound) => {}
        found => return found.map(drop),
    }
    note(&format!("Building the image {name}. This is needed only once."));
    let inputs = recipes::inputs(name)?;
    let request = default_request(name.parse().map_err(anyhow::Error::msg)?, &inputs);
    upload_context(api, inputs).await?;
    // The key is not one of the command's own, because a repeated command may no longer make this request.
    let key = random_text(24);
    let build: Build =
        api.fetch(|| api.request_with_key(Method::POST, "/v1/builds", &key).json(&request)).await?;
    follow(api, &build.id, stderr()).await
}

/// The request for a build with no options.
fn default_request(name: ImageName, inputs: &BuildInputs) -> NewBuild {
    NewBuild {
        name,
        dockerfile: inputs.dockerfile.clone(),
        context: Some(inputs.context_sha256.clone()),
        build_args: Some(inputs.arguments.clone()),
        target: None,
        no_cache: None,
        resources: None,
        registries: None,
    }
}

async fn upload_context(api: &Api, inputs: BuildInputs) -> Result<()> {
    let path = format!("/v1/build-contexts/{}", inputs.context_sha256);
    match api.get::<Untyped>(&path).await {
        Err(error) if error_code(&error) == Some(Code::NotFound) => {
            // This takes no key, so that the build's own key is the same with and without an upload.
            let uploaded =
                copying::upload_with::<Untyped>(api, inputs.context, || api.request(Method::PUT, &path))
                    .await;
            uploaded.map(drop).context("the folder was not uploaded")
        }
        found => found.map(drop),
    }
}

/// Prints the log until the build has ended. Fails unless the build has succeeded.
async fn follow(api: &Api, id: &BuildId, mut output: impl Write) -> Result<()> {
    let mut printed_lines = 0;
    let print_rest = async || {
        let path = format!("/v1/builds/{id}/logs?follow=true&offset={printed_lines}");
        let mut response = api.send_once(api.request(Method::GET, &path)).await?;
        let mut pending = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            pending.extend(chunk);
            let complete = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            let lines: Vec<u8> = pending.drain(..complete).collect();
            for line in String::from_utf8_lossy(&lines).split_terminator('\n') {
                writeln!(output, "{line}")?;
                printed_lines += 1;
            }
        }
        Ok(())
    };
    api.with_retries(print_rest).await?;
    let build: WithJson<Build> = api.get(&format!("/v1/builds/{id}")).await?;
    ensure!(build.status == BuildStatus::Succeeded, "{}", describe(build.raw_field("error")));
    Ok(())
}
