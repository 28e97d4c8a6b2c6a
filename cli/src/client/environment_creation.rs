//! `berm env create`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berm_types::checkpoints::NewCheckpoint;
use berm_types::environments::{GitCredentials, NewEnvironment, Repository};
use berm_types::id::ProjectId;
use berm_types::jobs::JobStatus;
use clap::Args;
use reqwest::Method;

use super::api::{Api, with_explicit_null};
use super::environment_settings::{HarnessOptions, NetworkOptions};
use super::errors::describe;
use super::packing::{self, FileFilter};
use super::presets::ModelKeys;
use super::printing::{note, with_spinner};
use super::reply::{Identified, Untyped, WithJson};
use super::sandboxes::{self, ENVIRONMENT};
use super::size_options::SizeOptions;
use super::{builds, copying, parse_key_value};

/// The name of the checkpoint that has the files of `--from`.
pub const START_CHECKPOINT: &str = "start";

#[derive(Args)]
pub struct CreateOptions {
    name: String,
    /// A local folder to copy into /workspace, with its Git history. Files that Git ignores are skipped
    #[arg(long, value_name = "FOLDER", conflicts_with = "repository")]
    from: Option<PathBuf>,
    #[command(flatten)]
    filter: FileFilter,
    #[command(flatten)]
    repository: RepositoryOptions,
    /// The name of the image to start from. `berm image list` shows the names
    #[arg(long)]
    image: Option<String>,
    /// Take the default user from the image's USER, and the workspace from its WORKDIR
    #[arg(long)]
    image_defaults: bool,
    #[command(flatten)]
    size: SizeOptions,
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    harness: HarnessOptions,
    #[command(flatten)]
    network: NetworkOptions,
    /// Set a variable for every Run, process and terminal. Forks inherit it, so it is no place for a secret
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    env: Vec<(String, String)>,
    /// The default user of Runs, processes and terminals, who also owns /workspace [default: root]
    #[arg(long, short)]
    user: Option<String>,
    /// Delete the Environment after this many seconds [default: never]
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u32>,
    /// The id of the Project that the Environment belongs to
    #[arg(long, value_name = "ID")]
    project: Option<ProjectId>,
}

#[derive(Args)]
struct RepositoryOptions {
    /// An HTTPS repository to clone into /workspace
    #[arg(long, value_name = "URL")]
    repository: Option<String>,
    /// The branch or tag of the repository to clone
    #[arg(long = "ref", requires = "repository")]
    reference: Option<String>,
    /// The id of the repository's commit to check out
    #[arg(long, requires = "repository", conflicts_with = "reference")]
    commit: Option<String>,
    /// Fetch only this many commits of the repository's history
    #[arg(long, requires = "repository")]
    depth: Option<u32>,
    /// Also clone the repository's submodules
    #[arg(long, requires = "repository")]
    submodules: bool,
    /// The user name for a private repository [default: git]
    #[arg(long, env = "BERM_GIT_USERNAME")]
    git_username: Option<String>,
    /// The password or access token for a private repository. The Environment never gets it
    #[arg(long, env = "BERM_GIT_PASSWORD", hide_env_values = true)]
    git_password: Option<String>,
}

impl RepositoryOptions {
    fn into_request(self) -> Option<Repository> {
        let password = self
            .git_password
            .map(|password| password.trim().to_owned())
            .filter(|password| !password.is_empty());
        Some(Repository {
            url: self.repository?,
            reference: self.reference,
            commit: self.commit,
            depth: self.depth,
            submodules: self.submodules.then_some(true),
            credentials: password.map(|password| GitCredentials { username: self.git_username, password }),
        })
    }
}

impl CreateOptions {
    fn into_request(self) -> NewEnvironment {
        NewEnvironment {
            name: self.name,
            image: self.image,
            use_image_defaults: self.image_defaults.then_some(true),
            resources: Some(self.size.wanted()),
            labels: Some(self.label.into_iter().collect()),
            project_id: self.project,
            repository: self.repository.into_request(),
            network_policy: self.network.into_policy(),
            env: (!self.env.is_empty()).then(|| self.env.into_iter().collect()),
            user: self.user,
            ttl_seconds: self.ttl.map(i64::from),
            harness: self.harness.into_harness(),
        }
    }

    pub async fn create(mut self, api: &Api) -> Result<WithJson<Identified>> {
        ENVIRONMENT.require_unused_name(api, &self.name).await?;
        let pack = |folder| packing::pack_project(&ENVIRONMENT, folder, &self.filter);
        let archive = self.from.as_deref().map(pack).transpose()?;
        let model_keys = self.harness.preset.map(|preset| ModelKeys::find(preset, &self.env)).transpose()?;
        self.env.extend(model_keys.iter().flat_map(ModelKeys::placeholders));
        if let (Some(preset), None) = (self.harness.preset, &self.image) {
            builds::build_recipe_if_missing(api, &preset.to_string()).await?;
            self.image = Some(preset.to_string());
        }
        let request = with_explicit_null(&self.into_request(), "/repository", "ref")?;
        let queued = api.submit_job(ENVIRONMENT.root, &request).await?;
        let environment_id = queued.environment_id.context("the job names no Environment")?;
        let path = format!("{}/{environment_id}", ENVIRONMENT.root);
        let setup = async {
            let job = with_spinner("Creating", api.wait_for_job(&queued.id)).await?;
            ensure!(job.status == JobStatus::Succeeded, "{}", describe(job.raw_field("error")));
            if let Some(archive) = archive {
                copying::upload::<Untyped>(api, &format!("{path}/archive"), archive).await?;
                let key = format!("{}.{START_CHECKPOINT}", api.next_key());
                let start = NewCheckpoint { name: Some(START_CHECKPOINT.into()), memory: None };
                let saving =
                    || api.request_with_key(Method::POST, &format!("{path}/checkpoints"), &key).json(&start);
                with_spinner("Saving", api.fetch::<Untyped>(saving)).await?;
            }
            if let Some(keys) = &model_keys {
                keys.store(api, &path).await?;
            }
            Ok(())
        };
        sandboxes::delete_on_failure(api, &path, setup).await?;
        let environment: WithJson<Identified> = api.get(&path).await?;
        if let Some(notice) = environment.raw_field("repository")["notice"].as_str() {
            note(&format!("berm: {notice}"));
        }
        Ok(environment)
    }
}
