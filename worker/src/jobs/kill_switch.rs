//! Tells a running job that its process must be killed, and why.

use berm_core::engine::jobs::Job;
use berm_core::engine::placement::UrgentRequests;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::host::Host;

#[derive(Default)]
pub struct KillSwitch(watch::Sender<Option<Order>>);

struct Order {
    job: JobId,
    is_drain_deadline: bool,
}

impl KillSwitch {
    pub fn update(&self, requests: &UrgentRequests) {
        let is_drain_deadline = requests.is_drain_deadline;
        self.0.send_replace(requests.job_to_kill.clone().map(|job| Order { job, is_drain_deadline }));
    }

    /// Resolves once the job is cancelled, or once a worker that is ending will wait for it no longer.
    pub async fn triggered(&self, host: &Host, job: &Job) {
        let mut orders = self.0.subscribe();
        let ordered = orders.wait_for(|order| order.as_ref().is_some_and(|order| order.job == job.id));
        let shutdown_deadline = async {
            host.shutdown.cancelled().await;
            sleep(host.settings.drain()).await;
        };
        tokio::select! {
            _ = ordered => {}
            () = shutdown_deadline => {}
        }
    }

    /// Call after [`Self::triggered`].
    pub fn cause(&self, job: &Job) -> Failure {
        match &*self.0.borrow() {
            Some(order) if order.job == job.id && !order.is_drain_deadline => {
                Failure::new(Code::Cancelled, "The job was cancelled.")
            }
            _ => Failure::new(
                Code::Interrupted,
                "The worker was drained or shut down. What was written is saved.",
            ),
        }
    }
}
