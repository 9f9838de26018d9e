//! The job endpoint, the dashboard and the metrics, on 127.0.0.1.
//!
//! ```sh
//! cargo run --example job_server -- --port 8080 --workers 2 --queue 100
//! curl --json '{"ms": 500}' -H 'Idempotency-Key: first' http://127.0.0.1:8080/jobs/sleep
//! ```

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{process, thread};

use actix_web::{App, HttpServer};
use actix_workpool::prometheus::Registry;
use actix_workpool::web::{Access, JobEndpoint, KeyScope, Monitor, liveness, metrics, readiness};
use actix_workpool::wire::JobRegistry;
use actix_workpool::{Job, JobContext, Pool};
use ciborium::Value;
use clap::Parser;
use serde::{Deserialize, Serialize};

/// Defines a job that has no state and cannot fail.
macro_rules! job {
    ($job:ident -> $output:ty, |$this:pat_param, $cx:pat_param| $body:expr) => {
        impl Job for $job {
            type State = ();
            type Output = $output;
            type Error = Infallible;

            fn run(self, _: &mut (), $cx: &JobContext) -> Result<$output, Infallible> {
                let $this = self;
                Ok($body)
            }
        }
    };
}

/// Gives back any value.
#[derive(Serialize, Deserialize)]
struct Echo(Value);
job!(Echo -> Value, |Echo(value), _| value);

/// Sleeps until the time is up or it is cancelled, and gives back its value.
#[derive(Serialize, Deserialize)]
struct Sleep {
    ms: u64,
}
job!(Sleep -> Sleep, |sleep, cx| {
    let began = Instant::now();
    while let Some(left) = Duration::from_millis(sleep.ms).checked_sub(began.elapsed()).filter(|_| !cx.is_cancelled()) {
        thread::sleep(left.min(Duration::from_millis(10)));
    }
    sleep
});

/// Gives the next number, from 1. Like those below, it takes any value.
#[derive(Serialize, Deserialize)]
struct Count(Value);
job!(Count -> u64, |_, _| {
    static COUNTED: AtomicU64 = AtomicU64::new(0);
    COUNTED.fetch_add(1, Ordering::Relaxed) + 1
});

#[derive(Serialize, Deserialize)]
struct Pid(Value);
job!(Pid -> u32, |_, _| process::id());

/// Panics, with its value as the message if that is text.
#[derive(Serialize, Deserialize)]
struct Panic(Value);
impl Job for Panic {
    type State = ();
    type Output = ();
    type Error = Infallible;

    fn run(self, _: &mut (), _: &JobContext) -> Result<(), Infallible> {
        panic!("{}", self.0.as_text().unwrap_or("a client asked for a panic"))
    }
}

#[derive(Parser)]
struct Arguments {
    /// The port on 127.0.0.1, or 0 for any that is free.
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// How many workers to keep. Default: up to one for each core.
    #[arg(long)]
    workers: Option<usize>,
    /// How many jobs may wait.
    #[arg(long, default_value_t = 10_000)]
    queue: usize,
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (arguments, registry) = (Arguments::parse(), Registry::new());
    let jobs = JobRegistry::new()
        .register::<Echo>("echo")
        .register::<Sleep>("sleep")
        .register::<Count>("count")
        .register::<Pid>("pid")
        .register::<Panic>("panic");
    let mut builder = Pool::builder().name("jobs").jobs(jobs).queue_capacity(arguments.queue).metrics(&registry);
    if let Some(workers) = arguments.workers {
        builder = builder.workers(workers);
    }
    let pool = builder.start().await?;

    let shared = pool.clone();
    let server = HttpServer::new(move || {
        App::new()
            .service(JobEndpoint::new(&shared, KeyScope::shared()).priorities(-100..=100).at("/jobs"))
            .service(Monitor::new(&shared, Access::public()).at("/pool"))
            .route("/metrics", metrics(&registry, Access::public()))
            .route("/live", liveness(&shared))
            .route("/ready", readiness(&shared))
    })
    // So that a client's disconnect drops its handler, which cancels its job.
    .h1_allow_half_closed(false)
    .shutdown_timeout(10)
    .bind(("127.0.0.1", arguments.port))?;

    println!("Listening on http://{}, with the dashboard at /pool/", server.addrs()[0]);
    server.run().await?;
    let report = pool.close(Duration::from_secs(10)).await;
    println!("Closed: {} jobs finished, {} still running.", report.stats.finished, report.still_running.len());
    report.still_running.iter().for_each(|job| println!("Still running: {} {}", job.name, job.id));
    Ok(())
}
