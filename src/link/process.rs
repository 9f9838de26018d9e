//! A worker's process, which is never left behind: not running, and not as a zombie.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tokio::net::unix::pipe;

/// A process that has closed its socket is about to exit, and its own exit code is worth the wait.
const TIME_TO_EXIT: Duration = Duration::from_millis(200);

pub(super) struct Process {
    child: Child,
    /// Readable once it has exited. Its socket says so too, unless a process that it forked holds that.
    exit: Option<pipe::Receiver>,
    is_reaped: bool,
}

impl Process {
    /// In a process group of its own, which a terminal's Ctrl-C does not reach and a kill covers.
    pub(super) fn spawn(command: &mut Command, memory_limit: Option<u64>) -> io::Result<Self> {
        let mut process = Process { child: command.process_group(0).spawn()?, exit: None, is_reaped: false };
        process.watch_and_limit(memory_limit)?;
        Ok(process)
    }

    #[cfg(target_os = "linux")]
    fn watch_and_limit(&mut self, memory_limit: Option<u64>) -> io::Result<()> {
        use rustix::process::{PidfdFlags, Resource, Rlimit, pidfd_open, prlimit};
        // It is no pipe, but only its readiness is asked for.
        let pidfd = pidfd_open(self.pid(), PidfdFlags::empty()).ok();
        self.exit = pidfd.and_then(|pidfd| pipe::Receiver::from_owned_fd_unchecked(pidfd).ok());
        if memory_limit.is_some() {
            prlimit(Some(self.pid()), Resource::Data, Rlimit { current: memory_limit, maximum: memory_limit })?;
        }
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    fn watch_and_limit(&mut self, memory_limit: Option<u64>) -> io::Result<()> {
        memory_limit.map_or(Ok(()), |_| Err(io::Error::other("a memory limit needs Linux")))
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn poll_exit(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.exit.as_ref().map_or(Poll::Pending, |exit| exit.poll_read_ready(cx).map(drop))
    }

    /// Does nothing once it has been reaped, for its id may be another's by then.
    pub(super) fn kill(&mut self) {
        if !self.is_reaped {
            _ = kill_process_group(self.pid(), Signal::KILL);
            _ = self.child.kill();
        }
    }

    /// Gives it `patience` to exit, kills whatever is left of its group, and says how it ended.
    pub(super) fn end_within(&mut self, patience: Duration) -> String {
        let (began, mut pause) = (Instant::now(), Duration::from_micros(50));
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        while !self.is_reaped
            && matches!(waitid(WaitId::Pid(self.pid()), options), Ok(None))
            && began.elapsed() < patience
        {
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(10));
        }
        self.kill();
        self.is_reaped = true;
        self.child
            .wait()
            .map_or_else(|error| format!("its exit status is unknown: {error}"), |status| status.to_string())
    }

    /// For a process that has closed its socket.
    pub(super) fn cause_of_death(&mut self) -> String {
        self.end_within(TIME_TO_EXIT)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end_within(Duration::ZERO);
    }
}
