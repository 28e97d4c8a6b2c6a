//! Builds the spec of a new sandbox.

use anyhow::Result;
use berm_core::accounts::projects;
use berm_core::engine::images::{self, ResolvedImage};
use berm_core::engine::sandboxes::{Profile, Spec};
use berm_core::engine::workers;
use berm_types::environments::WantedResources;
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, ProjectId};
use berm_types::images::ImageName;
use berm_types::sandboxes::{Isolation, Resources};
use sqlx::PgConnection;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::reply;
use crate::state::Api;

/// An image, with the name under which a client has asked for it.
pub struct NamedImage {
    pub name: String,
    pub image: ResolvedImage,
}

impl Check for WantedResources {
    fn check(&self) -> Checked {
        check::within("resources.cpus", self.cpus, 1..=32)?;
        check::within("resources.memoryMiB", self.memory_mib, 128..=262_144)?;
        check::within("resources.diskMiB", self.disk_mib, 64..=1_048_576)
    }
}

/// `None` is the default image.
pub async fn find_image(
    db: &mut PgConnection,
    account: &AccountId,
    name: Option<&str>,
) -> Result<NamedImage> {
    let name = name.unwrap_or(ImageName::DEFAULT);
    let image = images::resolve_with_implied_tag(db, account, name).await?.ok_or_else(|| match name {
        ImageName::DEFAULT => Failure::new(
            Code::ExecutionUnavailable,
            "There is no default image yet. The operator makes it with `berm image build`.",
        ),
        _ => Failure::invalid(format!("`image` names no image: there is none called `{name}`.")),
    })?;
    Ok(NamedImage { name: name.into(), image })
}

/// Like [`choose`], and also fills in the Project.
pub async fn choose_for_environment(
    caller: &Caller,
    db: &mut PgConnection,
    project: Option<&ProjectId>,
    image: &NamedImage,
    wanted: WantedResources,
) -> reply::Result<Spec> {
    let own_project = caller.scope().narrowed_to();
    let project_id = match project.or(own_project.as_ref()) {
        Some(project) => Some(projects::get(db, caller.scope(), project).await?.id),
        None => {
            caller.require_account_scope("or for a Project makes Environments")?;
            None
        }
    };
    Ok(Spec { project_id, ..choose(&caller.api, db, Profile::Environment, image, wanted).await? })
}

pub async fn choose(
    api: &Api,
    db: &mut PgConnection,
    profile: Profile,
    image: &NamedImage,
    wanted: WantedResources,
) -> Result<Spec> {
    let built = image.image.built.as_ref();
    let mut resources = with_defaults(profile, wanted);
    // A built image is a volume, whose size is fixed.
    if let Some(disk_mib) = built.map(|built| built.resources.disk_mib) {
        let rule = format!(
            "must be left out, or be {disk_mib} as in the image's build. Choose the size with `berm image build --disk-mib`"
        );
        check::require(wanted.disk_mib.is_none_or(|wanted| wanted == disk_mib), "resources.diskMiB", rule)?;
        resources.disk_mib = disk_mib;
    }
    Ok(Spec {
        project_id: None,
        app_id: None,
        template_digest: None,
        profile,
        isolation: choose_isolation(api, db, resources).await?,
        image_name: image.name.clone(),
        image_digest: image.image.digest.clone(),
        image_manifest: built.map(|built| built.manifest.clone()),
        workspace: None,
        resources,
    })
}

pub fn with_defaults(profile: Profile, wanted: WantedResources) -> Resources {
    let defaults = profile.default_resources();
    Resources {
        cpus: wanted.cpus.unwrap_or(defaults.cpus),
        memory_mib: wanted.memory_mib.unwrap_or(defaults.memory_mib),
        disk_mib: wanted.disk_mib.unwrap_or(defaults.disk_mib),
    }
}

/// Fails if the sandbox needs more memory than the largest worker has.
pub async fn choose_isolation(api: &Api, db: &mut PgConnection, resources: Resources) -> Result<Isolation> {
    let isolation = match api.settings.isolation {
        Some(isolation) => isolation,
        None => workers::default_isolation(db).await?,
    };
    if let Some(largest) = workers::largest_mib(db, isolation).await? {
        let rule = format!("is {}, and the largest worker has {largest}", resources.memory_mib);
        check::require(resources.memory_mib <= largest, "resources.memoryMiB", rule)?;
    }
    Ok(isolation)
}
