//! What it would cost a command if apalis, woken by a notification, told the worker of each job.

use std::sync::Arc;
use std::time::Duration;

use apalis::prelude::{BackendExt, BoxDynError, TaskBuilder, WorkerBuilder};
use apalis_postgres::{Config, PostgresStorage};
use berm_core::db;
use berm_harness::Setup;
use sqlx::PgPool;
use tokio::sync::Notify;

use crate::figures::{in_turns, milliseconds};

const ROUNDS: usize = 300;
/// Lets apalis acknowledge a task, so that no measurement pays for the previous measurement.
const REST: Duration = Duration::from_millis(20);

/// The ways to tell a worker. Each is also the name of a notification channel, and of a queue.
const NOTIFICATION: &str = "bench_notification";
const APALIS: &str = "bench_apalis";

async fn receive_notifications(pool: PgPool, delivered: Arc<Notify>) {
    db::listen(&pool, NOTIFICATION, |_| delivered.notify_one()).await;
}

async fn receive_tasks(pool: PgPool, delivered: Arc<Notify>) {
    let notified = Arc::new(Notify::new());
    let wakeups = futures::stream::unfold(notified.clone(), |notified| async move {
        notified.notified().await;
        Some(((), notified))
    });
    let backend = PostgresStorage::<u32>::new(&pool)
        .with_config(Config::default().queue(APALIS))
        .poll_with_stream(Box::pin(wakeups));
    let handler = move |_task: u32| {
        delivered.notify_one();
        async { Ok::<_, BoxDynError>(()) }
    };
    let worker = WorkerBuilder::new(APALIS).backend(backend).build(handler);
    let (ended, ()) = tokio::join!(worker.run(), db::listen(&pool, APALIS, |_| notified.notify_one()));
    ended.unwrap();
}

/// Commits a row that stands for a job, and waits until the receiver has heard of it.
async fn deliver(pool: &PgPool, channel: &str, delivered: &Notify) {
    let mut db = pool.begin().await.unwrap();
    sqlx::query("INSERT INTO bench_jobs DEFAULT VALUES").execute(&mut *db).await.unwrap();
    if channel == APALIS {
        let task = TaskBuilder::new(b"1".to_vec()).run_at_timestamp(0).build();
        apalis_postgres::queries::push_tasks(&mut *db, APALIS, vec![task]).await.unwrap();
    }
    sqlx::query("SELECT pg_notify($1, '')").bind(channel).execute(&mut *db).await.unwrap();
    db.commit().await.unwrap();
    delivered.notified().await;
}

pub fn run() {
    let berm = Setup::containers().set("APP_IDLE_SECONDS", 3600).start();
    let app = berm.app();
    berm.database.sql("CREATE TABLE bench_jobs (id serial PRIMARY KEY)");

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let pool = runtime.block_on(PgPool::connect(&berm.database.url())).unwrap();
    let delivered = Arc::new(Notify::new());
    runtime.spawn(receive_notifications(pool.clone(), delivered.clone()));
    // The future of an apalis worker cannot be sent to another thread.
    let handle = runtime.handle().clone();
    let task_pool = pool.clone();
    let task_delivered = delivered.clone();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let task_receiver = std::thread::spawn(move || {
        handle.block_on(async {
            tokio::select! {
                () = receive_tasks(task_pool, task_delivered) => {}
                _ = stopped => {}
            }
        })
    });
    let listeners = "SELECT pid::text FROM pg_stat_activity WHERE query LIKE 'LISTEN \"bench_%'";
    berm_harness::wait_until("both receivers to listen", || berm.database.sql(listeners).len() == 2);

    let time_delivery = |channel| {
        std::thread::sleep(REST);
        milliseconds(|| runtime.block_on(deliver(&pool, channel, &delivered)))
    };
    let time_command = || {
        std::thread::sleep(REST);
        milliseconds(|| assert_eq!(app.sh("echo ready"), "ready"))
    };
    let [notification, apalis, command] =
        in_turns(ROUNDS, [&|| time_delivery(NOTIFICATION), &|| time_delivery(APALIS), &time_command]);
    drop(stop);
    task_receiver.join().unwrap();

    let added_percent = 100.0 * (apalis.median() - notification.median()) / command.median();
    println!("  through apalis: {apalis}; by a notification alone: {notification}");
    println!(
        "  the difference is {added_percent:.0}% of a command, which takes {command}, in {ROUNDS} rounds"
    );
}
