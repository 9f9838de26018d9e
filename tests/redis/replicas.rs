//! Jobs that any replica can run, and replicas in processes of their own.

use std::fs::OpenOptions;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use actix_workpool::wire::JobRegistry;
use actix_workpool::{Builder, DurableJob, DurableQueue, Job, JobContext, Pool, Redis, SharedStats, Submit};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::server::{Running, Server};
use crate::support::*;

pub const SHORT_LEASE: Duration = Duration::from_millis(600);

#[derive(Clone, Serialize, Deserialize)]
pub enum Act {
    Give(u64),
    /// Waits at the door with this port, and gives its process's id.
    Knock(u16),
    /// Knocks, and runs until it is cancelled.
    Linger(u16),
    /// Fails until this attempt, whose number it gives.
    SucceedAt(u32),
    /// Adds its number to a file, and gives a value that no other run does.
    Record(PathBuf, u64),
    Panic,
    Die,
}

impl Job for Act {
    type State = ();
    type Output = u64;
    type Error = String;

    fn run(self, _: &mut (), cx: &JobContext) -> Result<u64, String> {
        let knock = |port| TcpStream::connect(("127.0.0.1", port)).unwrap();
        match self {
            Act::Give(number) => Ok(number),
            Act::Knock(port) => {
                _ = knock(port).read(&mut [0]);
                Ok(process::id().into())
            }
            Act::Linger(port) => {
                let _open = knock(port);
                until(|| cx.is_cancelled());
                Ok(0)
            }
            Act::SucceedAt(attempt) if cx.attempt() >= attempt => Ok(attempt.into()),
            Act::SucceedAt(_) => Err(format!("attempt {}", cx.attempt())),
            Act::Record(path, number) => {
                let mut file = OpenOptions::new().create(true).append(true).open(path).unwrap();
                file.write_all(format!("{number}\n").as_bytes()).unwrap();
                Ok(fastrand::u64(..) << 16 | number)
            }
            Act::Panic => panic!("on purpose"),
            Act::Die => {
                kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
                unreachable!()
            }
        }
    }
}

pub fn jobs() -> JobRegistry {
    JobRegistry::new().register::<Act>("act")
}

pub fn replica() -> Builder {
    one_worker().jobs(jobs())
}

pub fn queue(pool: &Pool) -> DurableQueue {
    pool.durable_queue().unwrap()
}

pub fn store(pool: &Pool, job: impl Into<Submit<Act>>) -> DurableJob<Act> {
    queue(pool).submit(job).wait().unwrap()
}

pub fn shared(pool: &Pool) -> SharedStats {
    queue(pool).stats().wait().unwrap()
}

/// A replica that takes no jobs until it is resumed.
pub fn paused(builder: Builder, redis: Redis) -> Pool {
    let pool = builder.redis(redis).start().wait().unwrap();
    pool.pause();
    pool
}

/// Where jobs say that they have started, and wait to be let go.
pub struct Door(TcpListener);

impl Door {
    pub fn new() -> Self {
        Door(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    pub fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    pub fn job(&self) -> Act {
        Act::Knock(self.port())
    }

    /// The next job to arrive goes on once this is dropped.
    pub fn hold(&self) -> TcpStream {
        self.0.accept().unwrap().0
    }

    pub fn assert_nobody_came(&self) {
        self.0.set_nonblocking(true).unwrap();
        assert_eq!(self.0.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        self.0.set_nonblocking(false).unwrap();
    }
}

/// A replica with a short lease. It is this executable, running the same test up to `serve_if_replica`.
pub struct Process(pub Running);

impl Process {
    pub fn start(server: &Server) -> Process {
        Process::with(&server.url(), |command| command)
    }

    pub fn with(url: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Process {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        command.env("REPLICA_OF", url).stdin(Stdio::piped());
        Process(Running::until_it_says(adjust(&mut command), "replica is starting").unwrap())
    }

    /// Has it send a job with the key "k" to its own pool.
    pub fn send_keyed(&mut self, job: &Act) {
        writeln!(self.0.0.stdin.as_ref().unwrap(), "{}", serde_json::to_string(job).unwrap()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0.0), signal).unwrap();
    }

    pub fn id(&self) -> u64 {
        self.0.0.id().into()
    }
}

pub fn serve_if_replica() {
    let Ok(url) = env::var("REPLICA_OF") else { return };
    println!("replica is starting");
    let pool = replica().redis(Redis::new(url).lease(SHORT_LEASE)).start().wait().unwrap();
    for line in io::stdin().lines() {
        let job: Act = serde_json::from_str(&line.unwrap()).unwrap();
        _ = pool.send(Submit::new(job).idempotency_key("k")).wait();
    }
    process::exit(0);
}
