//! State shared by all requests of one API process.

use std::sync::Arc;

use berm_core::db::root_key::RootKey;
use berm_core::environments::ports::PortLabel;
use berm_net::address_guard::AddressGuard;
use berm_net::guarded_post::GuardedPoster;
use berm_net::rpc::ConnectionPool;
use berm_storage::Store;
use berm_types::apps::{App, Stage};
use sqlx::PgPool;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;
use url::Url;
use utoipa_axum::router::OpenApiRouter;

use crate::edit_turns::EditTurns;
use crate::fairness::Fairness;
use crate::settings::Settings;
use crate::waiters::Waiters;
use crate::webhook_slots::WebhookSlots;

/// A preview's host name is `<slug>.preview.<domain>`.
pub const PREVIEW_LABEL: &str = "preview";

pub type Api = Arc<ApiState>;
pub type Routes = OpenApiRouter<Api>;

pub struct ApiState {
    pub pool: PgPool,
    pub store: Store,
    pub key: RootKey,
    pub workers: Arc<ConnectionPool>,
    pub settings: Settings,
    pub public_url: Url,
    pub waiters: Waiters,
    pub edit_turns: EditTurns,
    pub fairness: Fairness,
    pub webhook_client: GuardedPoster,
    pub webhook_slots: WebhookSlots,
    /// Wakes this process's queue of deliveries, which otherwise polls.
    pub delivery_ended: Notify,
    /// Wakes this process's queue of image jobs, which otherwise polls.
    pub image_job_submitted: Notify,
    /// Wakes this process's queue of batches, which otherwise polls.
    pub batch_round_queued: Notify,
    pub batch_steps: Semaphore,
    /// Limits the pulls and imports, each of which needs much temporary space.
    pub image_conversions: Semaphore,
    /// For the registries and the URLs that accounts name.
    pub address_guard: AddressGuard,
    /// Limits the searches for the sandbox that a signed URL belongs to, which anyone can cause.
    pub signature_searches: Semaphore,
    pub shutdown: CancellationToken,
}

impl ApiState {
    pub fn host_of(&self, slug: &str, stage: Stage) -> String {
        match stage {
            Stage::Preview => format!("{slug}.{PREVIEW_LABEL}.{}", self.settings.domain),
            Stage::Production => format!("{slug}.{}", self.settings.domain),
        }
    }

    pub fn origin_of(&self, host: &str) -> String {
        format!("{}://{}", self.public_url.scheme(), self.with_public_port(host))
    }

    /// Adds the port of the public URL, unless that is its scheme's default.
    pub fn with_public_port(&self, host: &str) -> String {
        self.public_url.port().map_or(host.into(), |port| format!("{host}:{port}"))
    }

    /// Whether an App with this slug would take the API's own host name, the parent domain of all
    /// previews, or a name that belongs to a port.
    pub fn is_reserved(&self, slug: &str) -> bool {
        slug == PREVIEW_LABEL
            || PortLabel::parse(slug).is_some()
            || self.public_url.host_str() == Some(&self.host_of(slug, Stage::Production))
    }

    /// Fills in the App's URL, which depends on this process's settings.
    pub fn with_url(&self, app: App) -> App {
        App { url: self.origin_of(&self.host_of(&app.slug, Stage::Production)), ..app }
    }
}
