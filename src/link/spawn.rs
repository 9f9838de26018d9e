//! Starting a pool of worker processes, and each of those.

use std::any::type_name;
use std::fmt::{self, Debug};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::driver::{Ends, Link};
use super::memory::{self, Memory};
use super::process::Process;
use super::{child, handshake};
use crate::engine::Engine;
use crate::queue::Phase;
use crate::settings::Site;
use crate::wire::{Control, Hello, VERSION};
use crate::{Builder, Pending, Pool, ProcessNode, StartError};

/// A hello takes no work, so a program that is this slow is not a worker.
const TIME_FOR_HELLO: Duration = Duration::from_secs(30);

/// How a pool's worker processes are run, for [`Builder::start_processes`].
#[derive(Clone)]
#[must_use]
pub struct Processes {
    command: Option<Arc<dyn Fn() -> Command + Send + Sync>>,
    grace: Duration,
    memory_limit: Option<u64>,
}

impl Processes {
    /// Each worker is this executable again, with the same arguments. Its `main` must begin with
    /// [`serve_if_worker`](crate::serve_if_worker).
    pub fn new() -> Self {
        Processes { command: None, grace: Duration::from_secs(1), memory_limit: None }
    }

    /// Each worker is the program that `command` gives, which speaks the protocol on its standard input.
    pub fn command(command: impl Fn() -> Command + Send + Sync + 'static) -> Self {
        Processes { command: Some(Arc::new(command)), ..Processes::new() }
    }

    /// How long a job has to return once it is cancelled or has timed out, and a worker to exit once
    /// it is told to. Then the process is killed. Default: 1 s.
    pub fn grace(self, grace: Duration) -> Self {
        Processes { grace, ..self }
    }

    /// The most heap and thread stacks that each worker may have, as `RLIMIT_DATA`. Past it, allocation
    /// fails, and a Rust worker aborts. Linux only. Default: none.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Processes { memory_limit: Some(bytes), ..self }
    }

    fn spawn(&self, state: &str, engine: &Arc<Engine>, seat: usize) -> io::Result<Link> {
        let (stream, theirs) = UnixStream::pair()?;
        let mut command = self.command.as_ref().map_or_else(this_program, |command| Ok(command()))?;
        command.env(child::VARIABLE, state).stdin(OwnedFd::from(theirs));
        let spawned = Process::spawn(&mut command, self.memory_limit);
        let mut process =
            spawned.map_err(|error| io::Error::other(format!("cannot run {:?}: {error}", command.get_program())))?;
        // It holds the other end, whose closing is how a death shows.
        drop(command);
        match greet(stream, process.id(), engine) {
            Ok((ends, node)) => Link::new(engine, seat, Ends { process: Some((process, self.grace)), ..ends }, node),
            Err(error) if error.kind() == io::ErrorKind::Other => Err(error),
            Err(_) => {
                Err(io::Error::other(format!("its process ended before it was ready: {}", process.cause_of_death())))
            }
        }
    }
}

fn this_program() -> io::Result<Command> {
    // On Linux, the very file that is running, even if a deploy has replaced it.
    let mut command =
        Command::new(if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { env::current_exe()? });
    let mut arguments = env::args_os();
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    Ok(command)
}

fn greet(stream: UnixStream, pid: u32, engine: &Engine) -> io::Result<(Ends, ProcessNode)> {
    let settings = &engine.settings;
    let (offer, codec, _) = handshake::receive_hello(&stream, settings.start_timeout.min(TIME_FOR_HELLO))?;
    let missing: Vec<_> = engine.jobs.names().into_iter().filter(|job| !offer.jobs.contains(job)).collect();
    if !missing.is_empty() {
        return Err(io::Error::other(format!("its process does not have the jobs {missing:?}")));
    }
    let features: Vec<_> = offer.features.into_iter().find(|feature| feature == memory::FEATURE).into_iter().collect();
    let memory = features.first().map(|_| Memory::create()).transpose()?;

    let answer = Hello {
        features: features.clone(),
        max_frame_bytes: Some(settings.frames.bytes),
        stack_size: Some(settings.stack_size),
        ..Hello::new(&[codec], engine.jobs.names())
    };
    let descriptors: Vec<_> = memory.iter().map(Memory::descriptor).collect();
    handshake::send(&stream, &Control::Hello(answer).to_frame(codec), &descriptors)?;
    await_readiness(&stream, engine)?;
    match handshake::receive(&stream, TIME_FOR_HELLO)?.control {
        Control::Ready => {}
        other => return Err(io::Error::other(format!("it sent {other:?} in place of ready"))),
    }
    let node = ProcessNode { pid, version: VERSION, codec, jobs: offer.jobs, features };
    Ok((Ends { stream, process: None, memory, longest_body: settings.frames.bytes }, node))
}

/// A state may take for ever to build, and a close must still end its process.
fn await_readiness(stream: &UnixStream, engine: &Engine) -> io::Result<()> {
    let (began, patience) = (Instant::now(), engine.settings.start_timeout);
    let slice = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
    while retry_on_intr(|| poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&slice)))? == 0 {
        if began.elapsed() >= patience || engine.update(|queue| queue.phase() == Phase::Stopped) {
            return Err(io::Error::other(format!("it said nothing for {:?}", began.elapsed().min(patience))));
        }
    }
    Ok(())
}

impl Default for Processes {
    fn default() -> Self {
        Processes::new()
    }
}

impl Debug for Processes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Processes")
            .field("grace", &self.grace)
            .field("memory_limit", &self.memory_limit)
            .finish_non_exhaustive()
    }
}

impl<S> Builder<S> {
    /// Starts a pool whose workers are processes. It takes only the [registered jobs](Self::jobs),
    /// survives their crashes, and kills one that goes on after its timeout or cancellation. Unix only.
    pub fn start_processes(mut self, processes: Processes) -> Pending<Result<Pool<S>, StartError>> {
        let state = type_name::<S>();
        let problem = match () {
            () if child::is_awaited_as_worker() => {
                Some("was reached in a worker process, before its serve_if_worker".to_owned())
            }
            () if processes.command.is_none() && !child::is_served(state) => {
                Some(format!("needs main to begin with a call of serve_if_worker, for the state {state}"))
            }
            () if self.jobs.jobs.names().is_empty() => {
                Some("needs the jobs that its workers run: see Builder::jobs".to_owned())
            }
            () => None,
        };
        if let Some(problem) = problem {
            return Pending::new(async { Err(StartError::Setting { setting: "start_processes", problem }) });
        }
        self.settings.queue.site = Site::Processes;
        self.start_crew(Link::factory(move |engine, seat| processes.spawn(state, engine, seat)))
    }
}
