//! A Worker's life when its jobs run at the far end of a socket.

mod replies;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, mem, thread};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::SinkExt;
use rustix::net::Shutdown;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::codec::Framed;

use super::memory::Memory;
use super::process::Process;
use super::release;
use crate::actors::StateFactory;
use crate::clock::{self, Time, nanos};
use crate::contain::discard;
use crate::engine::{Desk, Engine, SharedTask, Turn};
use crate::policy::doubling_delay;
use crate::queue::{Interruption, Look, Next, Numbered, Phase};
use crate::spin::{BEFORE_SLEEP, Spinner};
use crate::wire::{Area, Codec, Control, Frame, FrameCodec, Limits, Payload, frame_len};
use crate::{Error, ProcessNode};

/// Jobs are sent ahead to cover about this much time, which is what a more urgent job may wait.
const AHEAD_NANOS: u64 = 500_000;
const MOST_AHEAD: usize = 256;
/// What is sent ahead counts against the memory limit of the job that runs meanwhile.
const MOST_BYTES_AHEAD: usize = 256 << 10;
const LEAST_AHEAD_FOR_A_NAP: u64 = 8;
/// Jobs that have been behind one job for this long are recalled.
const PATIENCE: Duration = Duration::from_millis(2);
/// The close's own grace has passed by then. It is longer than the close waits to name the jobs.
const GRACE_ONCE_STOPPED: Duration = Duration::from_millis(200);
/// An idle process that leaves its jobs untouched for this long, and for its grace, is frozen.
const LEAST_TIME_TO_CLAIM: Duration = Duration::from_secs(2);

type Reply = Result<Payload, (Error, Option<Payload>)>;

/// What a handshake leaves.
pub(super) struct Ends {
    pub(super) stream: UnixStream,
    /// With its grace. `None` if the far end is a pool that this one is attached to.
    pub(super) process: Option<(Process, Duration)>,
    pub(super) memory: Option<Memory>,
    /// The far end's `max_frame_bytes`.
    pub(super) longest_body: usize,
}

struct Sent {
    job: Numbered<SharedTask>,
    at: Time,
    is_async: bool,
    len: usize,
}

pub(crate) struct Link {
    engine: Arc<Engine>,
    seat: usize,
    desk: Arc<Desk>,
    frames: Framed<tokio::net::UnixStream, FrameCodec>,
    codec: Codec,
    longest_body: usize,
    reply_limits: Limits,
    process: Option<(Process, Duration)>,
    memory: Option<Memory>,
    last_fetched: Bytes,
    /// By their ids on this link, which count up.
    in_flight: BTreeMap<u64, Sent>,
    bytes_in_flight: usize,
    ids_by_number: HashMap<u64, u64>,
    next_id: u64,
    /// The jobs that have been asked to stop, and when their process is killed if they have not.
    asked_to_stop: BTreeMap<u64, Time>,
    /// For how long, since its last reply, the process has left jobs untouched that were then recalled.
    ignored_for: Duration,
    last_reply: Time,
    last_recall: Time,
    /// What a job has lately taken in the process, with its share of the crossing.
    nanos_per_job: u64,
    timer: Pin<Box<Sleep>>,
    timer_due: Time,
    spinner: Spinner,
    /// Why this side has ended the link, while its last replies are still read.
    cut_because: Option<String>,
    is_dead: bool,
}

impl Link {
    /// `connect` is called inside the worker's own runtime.
    pub(super) fn factory(
        connect: impl Fn(&Arc<Engine>, usize) -> io::Result<Link> + Send + Sync + 'static,
    ) -> StateFactory {
        Arc::new(move |engine, seat, runtime| {
            let _runtime = runtime.get()?.tokio_runtime().enter();
            // A far end that comes up and dies at once must not be started in a tight loop.
            if let Some(doublings) = engine.desk(seat).futile_lives.get().checked_sub(2) {
                thread::sleep(doubling_delay(
                    Duration::from_millis(25),
                    Duration::from_secs(1),
                    doublings.min(9) as u32,
                    1.0,
                ));
            }
            Ok(Box::new(connect(engine, seat).map_err(|error| error.to_string())?))
        })
    }

    pub(super) fn new(engine: &Arc<Engine>, seat: usize, ends: Ends, node: ProcessNode) -> io::Result<Link> {
        let (Ends { stream, process, memory, longest_body }, desk, codec) = (ends, engine.desk(seat), node.codec);
        stream.set_nonblocking(true)?;
        let reply_limits = engine.settings.frames.with_bytes(engine.settings.frames.bytes.max(longest_body));
        let frames = Framed::new(stream.try_into()?, FrameCodec::without_raw_frames(reply_limits));
        *desk.process.lock() = Some(Arc::new(node));
        Ok(Link {
            engine: engine.clone(),
            seat,
            desk,
            frames,
            codec,
            longest_body,
            reply_limits,
            bytes_in_flight: 0,
            ignored_for: Duration::ZERO,
            process,
            memory,
            last_fetched: Bytes::new(),
            in_flight: BTreeMap::new(),
            ids_by_number: HashMap::default(),
            next_id: 0,
            asked_to_stop: BTreeMap::new(),
            last_reply: Time::default(),
            last_recall: Time::default(),
            nanos_per_job: 2 * AHEAD_NANOS,
            timer: Box::pin(sleep(Duration::ZERO)),
            timer_due: Time::NEVER,
            spinner: Spinner::default(),
            cut_because: None,
            is_dead: false,
        })
    }

    /// Runs jobs until there is nothing to do (pending), or the worker is to leave (ready).
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.process.as_ref().is_some_and(|(process, _)| process.poll_exit(cx).is_ready()) {
            self.stop_reading();
        }
        let reply_before = self.last_reply;
        if let Poll::Ready(broken_by) = self.read_replies(cx) {
            self.bury(broken_by);
            return Poll::Ready(());
        }
        let now = clock::now();
        let is_stopped = self.pass_on_interruptions(now);
        if self.recall_due() <= now {
            self.recall();
        }
        if self.kill_due() <= now {
            self.cut("a job went on after it was told to stop".to_owned());
        }
        if self.frozen_at() <= now {
            self.cut("it stopped taking jobs".to_owned());
        }
        // Only a worker that has just ended a job may spin for the next.
        let look = if self.last_reply == reply_before { Look::Last } else { Look::First };
        if self.cut_because.is_none() && (self.take_jobs(look, now) || is_stopped && self.in_flight.is_empty()) {
            return Poll::Ready(());
        }
        self.write(cx);
        if self.nap()
            || self.spin_for_reply()
            || self.memory.as_ref().is_some_and(|memory| !memory.may_sleep())
            || self.set_timer(cx).is_ready()
        {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Sleeps through half of the jobs that have been sent ahead, and says whether it did. Otherwise each
    /// reply would wake this thread, and take the core from the process that is to run the next job.
    fn nap(&self) -> bool {
        let ahead = self.in_flight.len().saturating_sub(1) as u64;
        let naps = ahead >= LEAST_AHEAD_FOR_A_NAP && self.recall_due() != Time::NEVER;
        if naps {
            thread::sleep(Duration::from_nanos((ahead * self.nanos_per_job).min(AHEAD_NANOS) / 2));
        }
        naps
    }

    /// Watches the ring if all that is in flight should end before this thread could sleep. Says whether a reply came.
    fn spin_for_reply(&mut self) -> bool {
        let is_imminent = (1..=nanos(BEFORE_SLEEP)).contains(&(self.in_flight.len() as u64 * self.nanos_per_job));
        self.memory.as_ref().is_some_and(|memory| is_imminent && self.spinner.spin(|| memory.has_replies()))
    }

    fn forget(&mut self, id: u64) -> Option<Sent> {
        self.asked_to_stop.remove(&id);
        let sent = self.in_flight.remove(&id)?;
        self.ids_by_number.remove(&sent.job.number);
        self.bytes_in_flight -= sent.len;
        Some(sent)
    }

    fn conclude(&self, job: Numbered<SharedTask>, reply: Reply, started: Time) {
        job.task.remote().conclude(reply, &mut Turn::new(&self.engine, self.seat, job.number, Some(started)));
        discard(job);
    }

    /// Says whether the pool has stopped.
    fn pass_on_interruptions(&mut self, now: Time) -> bool {
        let (interrupted, is_stopped) =
            self.engine.update(|queue| (queue.take_newly_interrupted(self.seat), queue.phase() == Phase::Stopped));
        if !interrupted.is_empty() {
            // So that one which has not started never does.
            self.recall();
        }
        for (number, reason) in interrupted {
            let Some(&id) = self.ids_by_number.get(&number) else { continue };
            let grace = self.process.as_ref().map_or(Duration::MAX, |(_, grace)| *grace);
            self.asked_to_stop.insert(id, now.after(grace));
            self.send(Control::Cancel { id: id.into(), leave: reason != Interruption::Cancelled }.to_frame(self.codec));
        }
        if is_stopped {
            self.asked_to_stop.values_mut().for_each(|due| *due = now.after(GRACE_ONCE_STOPPED).min(*due));
        }
        is_stopped
    }

    fn kill_due(&self) -> Time {
        self.asked_to_stop.values().copied().min().filter(|_| self.cut_because.is_none()).unwrap_or(Time::NEVER)
    }

    /// Since when the process has had nothing to do but start the first job in flight.
    fn untouched_since(&self) -> Option<Time> {
        let ((&id, first), memory) = self.in_flight.first_key_value().zip(self.memory.as_ref())?;
        (!memory.is_claimed(id)).then_some(first.at.max(self.last_reply))
    }

    fn frozen_at(&self) -> Time {
        let untouched = self.untouched_since().zip(self.process.as_ref()).filter(|_| self.cut_because.is_none());
        untouched.map_or(Time::NEVER, |(since, (_, grace))| {
            since.after(LEAST_TIME_TO_CLAIM.max(*grace).saturating_sub(self.ignored_for))
        })
    }

    fn recall_due(&self) -> Time {
        match self.in_flight.first_key_value() {
            Some((_, first)) if self.in_flight.len() > 1 && !first.is_async => {
                first.at.max(self.last_reply).max(self.last_recall).after(PATIENCE)
            }
            _ => Time::NEVER,
        }
    }

    fn withdraw_unclaimed(&self) -> Vec<u64> {
        let first = self.memory.as_ref().map_or(u64::MAX, |memory| memory.withdraw(self.next_id).start);
        self.in_flight.range(first..).map(|(&id, _)| id).collect()
    }

    fn recall(&mut self) {
        self.ignored_for += self.untouched_since().map_or(Duration::ZERO, |since| clock::now().since(since));
        let unclaimed = self.withdraw_unclaimed();
        unclaimed.into_iter().for_each(|id| self.take_back(id));
        self.last_recall = clock::now();
    }

    fn take_back(&mut self, id: u64) {
        let Some(Sent { job, at, .. }) = self.forget(id) else { return };
        job.task.remote().unpack(&self.engine, self.seat);
        self.give_back(job, at);
    }

    fn give_back(&self, job: Numbered<SharedTask>, at: Time) {
        if !self.engine.update(|queue| queue.recall(self.seat, job.number, clock::now())) {
            self.conclude(job, Err((Error::Cancelled { started: false }, None)), at);
        }
    }

    /// Says whether the worker is to leave.
    fn take_jobs(&mut self, mut look: Look, mut now: Time) -> bool {
        while self.in_flight.first_key_value().is_none_or(|(_, first)| first.is_async) {
            match self.engine.take(self.seat, mem::replace(&mut look, Look::Last)) {
                Next::Spin => {
                    self.spinner.spin(|| self.engine.seems_to_have_jobs());
                    now = clock::now();
                }
                Next::Run(job) => self.send_job(job, false, None, now),
                Next::Host(job) => self.send_job(job, true, None, now),
                Next::Leave => return true,
                Next::Park => break,
                _ => {}
            }
        }
        let room =
            ((AHEAD_NANOS / self.nanos_per_job.max(1)) as usize).min(MOST_AHEAD).saturating_sub(self.in_flight.len());
        if room > 0
            && self.last_recall <= self.last_reply
            && self.memory.is_some()
            && self.bytes_in_flight < MOST_BYTES_AHEAD / 2
            && self.asked_to_stop.is_empty()
            && !self.in_flight.is_empty()
        {
            let ahead = self.engine.update(|queue| queue.take_ahead(self.seat, room, now));
            for job in ahead {
                match self.last_recall <= self.last_reply {
                    true => self.send_job(job, false, Some(MOST_BYTES_AHEAD.saturating_sub(self.bytes_in_flight)), now),
                    false => self.give_back(job, now),
                }
            }
        }
        false
    }

    /// A job that is sent ahead has so much `room`, and is recalled instead if its frame is longer.
    fn send_job(&mut self, job: Numbered<SharedTask>, is_async: bool, room: Option<usize>, now: Time) {
        let id = self.next_id;
        // A frame that is not sent after all would never free the area.
        let area = self.memory.as_ref().filter(|_| room.is_none()).map(|memory| memory as &dyn Area);
        let packed =
            job.task.remote().pack(&Turn::new(&self.engine, self.seat, job.number, Some(now)), id, self.codec, area);
        let checked = packed.and_then(|frame| {
            let header = frame.as_bytes().first_chunk().expect("a frame begins with its header");
            Ok((frame_len(header, Limits::NONE.with_bytes(self.longest_body))? + frame.shared_len, frame))
        });
        let (len, frame) = match checked {
            Ok(checked) => checked,
            Err(error) => return self.conclude(job, Err((error, None)), now),
        };
        if room.is_some_and(|room| len > room) {
            job.task.remote().unpack(&self.engine, self.seat);
            self.last_recall = clock::now();
            return self.give_back(job, now);
        }
        self.send(frame);
        self.bytes_in_flight += len;
        self.next_id += 1;
        self.ids_by_number.insert(job.number, id);
        self.in_flight.insert(id, Sent { job, at: now, is_async, len });
    }

    fn send(&mut self, frame: Frame) {
        self.frames.write_buffer_mut().extend_from_slice(frame.as_bytes());
    }

    fn write(&mut self, cx: &mut Context<'_>) {
        if matches!(self.frames.poll_flush_unpin(cx), Poll::Ready(Err(_))) {
            self.frames.write_buffer_mut().clear();
            self.stop_reading();
        }
        release(self.frames.read_buffer_mut());
        release(self.frames.write_buffer_mut());
    }

    /// Ready if something is due already. The timer is moved only to bring it forward.
    fn set_timer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let due = self.recall_due().min(self.kill_due()).min(self.frozen_at());
        if due < self.timer_due {
            self.timer_due = due;
            self.timer.as_mut().reset(Instant::now() + due.since(clock::now()).min(Duration::from_secs(3600)));
        }
        if self.timer_due == Time::NEVER {
            return Poll::Pending;
        }
        self.timer.as_mut().poll(cx).map(|()| self.timer_due = Time::NEVER)
    }

    /// What has arrived is still read, and then the stream ends.
    fn stop_reading(&self) {
        _ = rustix::net::shutdown(self.frames.get_ref(), Shutdown::Read);
    }

    fn cut(&mut self, cause: String) {
        self.cut_because.get_or_insert(cause);
        self.process.iter_mut().for_each(|(process, _)| process.kill());
        self.stop_reading();
    }

    /// Fails the jobs that had started, and gives the rest back to the queue.
    fn bury(&mut self, broken_by: Option<String>) {
        broken_by.into_iter().for_each(|cause| self.cut(cause));
        let status = self.process.as_mut().map(|(process, _)| process.cause_of_death());
        let cause = match (self.cut_because.take(), status) {
            (Some(cause), Some(_)) => format!("killed, because {cause}"),
            (Some(cause), None) | (None, Some(cause)) => cause,
            (None, None) => "the pool's socket closed".to_owned(),
        };
        tracing::warn!(pool = self.engine.settings.name, worker = self.seat, cause, "a worker was lost");
        self.is_dead = true;
        self.engine.update(|queue| queue.worker_died(self.seat, &cause, clock::now()));
        let (lost, first) =
            (Error::WorkerLost { cause }, self.in_flight.first_key_value().map(|(&id, sent)| (id, sent.job.number)));
        for id in self.withdraw_unclaimed() {
            let suspect = first.filter(|&(first, _)| first == id);
            if suspect
                .is_none_or(|(_, number)| self.engine.update(|queue| queue.may_outlive_a_process(self.seat, number)))
            {
                self.take_back(id);
            }
        }
        if self.in_flight.is_empty() && self.last_reply == Time::default() {
            self.desk.futile_lives.add_one();
        }
        while let Some((_, Sent { job, at, .. })) = self.in_flight.pop_first() {
            self.conclude(job, Err((lost.clone(), None)), at.max(self.last_reply));
        }
        while !matches!(self.engine.take(self.seat, Look::Last), Next::Leave) {}
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some((process, grace)) = self.process.as_mut().filter(|_| !self.is_dead) {
            let goodbye = [self.frames.write_buffer(), Control::Close.to_frame(self.codec).as_bytes()].concat();
            _ = rustix::io::write(self.frames.get_ref(), &goodbye);
            process.end_within(*grace);
        }
        self.desk.process.lock().take();
    }
}
