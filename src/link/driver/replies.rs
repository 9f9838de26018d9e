//! Reading what the far end has answered, from the socket and from the ring.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use tokio_util::codec::Decoder;

use super::{AHEAD_NANOS, Link, Reply, Sent};
use crate::Error;
use crate::clock::{self, Time};
use crate::error::Code;
use crate::link::has_hung_up;
use crate::wire::{Control, Directions, Envelope, Frame, FrameCodec, Id, Incoming, StreamError};

/// About what a process spends on a job besides running it.
const CROSSING_NANOS: u64 = 1_000;

struct Answered {
    sent: Sent,
    reply: Reply,
    run_nanos: Option<u64>,
}

impl Link {
    /// Ready once the stream has ended, with the cause unless it was the far end's closing.
    pub(super) fn read_replies(&mut self, cx: &mut Context<'_>) -> Poll<Option<String>> {
        let mut answers = Vec::new();
        // The ring after the socket, so that a process whose socket has closed has put its last there.
        let end = self.read_socket(&mut answers, cx).and_then(|end| self.read_ring(&mut answers).map(|()| end));
        if !answers.is_empty() {
            self.conclude_all(answers);
        }
        end.map_or_else(|cause| Poll::Ready(Some(format!("it broke the protocol: {cause}"))), |end| end.map(|()| None))
    }

    fn read_socket(&mut self, answers: &mut Vec<Answered>, cx: &mut Context<'_>) -> Result<Poll<()>, String> {
        while let Poll::Ready(frame) = self.frames.poll_next_unpin(cx) {
            match frame {
                Some(Ok(frame)) => answers.extend(self.read_reply(frame)?),
                // A frame that is cut short is the mark of a death, which has a better cause.
                Some(Err(StreamError::Frame(error)))
                    if !has_hung_up(self.frames.get_ref(), Some(&Default::default())) =>
                {
                    return Err(error.to_string());
                }
                None | Some(Err(_)) => return Ok(Poll::Ready(())),
            }
        }
        Ok(Poll::Pending)
    }

    fn read_ring(&mut self, answers: &mut Vec<Answered>) -> Result<(), String> {
        let Some(memory) = &self.memory else { return Ok(()) };
        let mut frames = memory.take_replies().map_err(|error| error.to_string())?;
        let mut codec = FrameCodec::without_raw_frames(self.reply_limits);
        while let Some(frame) = codec.decode_eof(&mut frames).map_err(|error| error.to_string())? {
            answers.extend(self.read_reply(frame)?);
        }
        Ok(())
    }

    fn read_reply(&mut self, frame: Frame) -> Result<Option<Answered>, String> {
        let (limits, mut run_nanos) = (self.reply_limits, None);
        let (id, reply) = match (frame.read(limits), &self.memory) {
            (Ok(Incoming::Envelope(Envelope::Result { id, payload }, with)), _) => {
                run_nanos = with.and_then(|with| with.decode::<Directions>().ok()?.run_ns);
                (id, Ok(payload))
            }
            (Ok(Incoming::Envelope(Envelope::Error { id, failure }, payload)), _) => {
                (id.ok_or_else(|| failure.to_string())?, Err((failure.into_error(), payload)))
            }
            (Ok(Incoming::Control(Control::Shared { len })), Some(memory)) if len > frame.as_bytes().len() => {
                let frame = memory.fetch(len, &mut self.last_fetched).map_err(|error| error.to_string())?;
                return self.read_reply(frame);
            }
            (Ok(Incoming::Control(Control::Look)), _) => return Ok(None),
            (Ok(_), _) => return Err("it sent an envelope that only the other side may".to_owned()),
            (Err(rejection), _) => {
                let cause = rejection.error.to_string();
                (rejection.id.ok_or(&cause)?, Err((Error::BadOutput { cause }, None)))
            }
        };
        let number = if let Id::Integer(number) = id { u64::try_from(number).ok() } else { None };
        let sent = number
            .and_then(|id| self.forget(id))
            .ok_or_else(|| format!("it answered {id:?}, which is not in flight"))?;
        Ok(Some(Answered { sent, reply, run_nanos }))
    }

    fn conclude_all(&mut self, answers: Vec<Answered>) {
        // The median, because a short job looks long when its process is descheduled.
        let mut times: Vec<_> = answers.iter().filter_map(|answer| answer.run_nanos).collect();
        if let Some(middle) = times.len().checked_sub(1).map(|last| last / 2) {
            let median = (*times.select_nth_unstable(middle).1).min(2 * AHEAD_NANOS) + CROSSING_NANOS;
            self.nanos_per_job = if times.len() > 2 { median } else { median.midpoint(self.nanos_per_job) };
        }
        self.desk.futile_lives.set(0);
        self.ignored_for = Duration::ZERO;
        let (mut has_panicked, engine) = (false, self.engine.clone());
        // Callers are woken once all of these have their outcomes, and not to take the core in between.
        let _wakes = (answers.len() > 1).then(|| engine.courier.watch());
        for Answered { sent: Sent { job, at, is_async, .. }, reply, run_nanos } in answers {
            let (now, not_before) = (clock::now(), if is_async { at } else { at.max(self.last_reply) });
            has_panicked |= reply.as_ref().is_err_and(|(error, _)| error.kind() == Code::Panicked);
            self.conclude(job, reply, run_nanos.map_or(not_before, |nanos| Time(now.0.saturating_sub(nanos)).max(at)));
            self.last_reply = now;
        }
        if has_panicked {
            self.recall();
        }
    }
}
