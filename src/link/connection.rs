//! One attached client, as the pool that listens serves it.

use std::process;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use foldhash::HashMap;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::ReadHalf;
use tokio::sync::mpsc;
use tokio::task::{consume_budget, spawn_blocking};
use tokio::time::{sleep, timeout};
use tokio_util::codec::FramedRead;
use tokio_util::sync::CancellationToken;

use super::{handshake, has_hung_up, release};
use crate::Failure;
use crate::engine::{Departure, Engine};
use crate::queue::{Interruption, Place};
use crate::wire::{
    Codec, Control, Envelope, Frame, FrameCodec, Hello, Id, Incoming, LONGEST_DECODED_INLINE, Limits, Peer, ReplyBy,
    Request, StreamError, error_frame,
};

/// With more jobs unanswered, or more bytes of replies unread, a client is not read from.
pub(super) const MOST_IN_FLIGHT: usize = 1024;
/// So that a pool with next to no queue can still be kept busy.
const LEAST_IN_FLIGHT: usize = 16;
const MOST_UNSENT_BYTES: usize = 1 << 20;
/// Replies to jobs in flight still pile up for a client that has stalled, until it is dropped at this.
const UNSENT_BYTES_TO_GIVE_UP: usize = 256 << 20;

const TIME_FOR_HELLO: Duration = Duration::from_secs(5);
const TIME_FOR_LAST_REPLIES: Duration = Duration::from_secs(1);
/// How often a client that is not being read from is checked for having gone.
const BETWEEN_CHECKS: Duration = Duration::from_millis(50);

type Frames<'a> = FramedRead<ReadHalf<'a>, FrameCodec>;

struct Reply {
    id: Option<Id>,
    /// Its request's place among this client's frames.
    request: u64,
    request_len: usize,
    frame: Frame,
}

pub(super) fn turn_away(stream: &UnixStream, code: &str, message: &str, codec: Codec) {
    let failure = Failure { code: code.to_owned(), message: message.to_owned(), started: false };
    _ = rustix::io::write(stream, error_frame(None, failure, codec, Limits::NONE).as_bytes());
}

async fn greet(frames: &mut Frames<'_>, engine: &Engine) -> Result<Codec, (&'static str, String, Codec)> {
    let frame = match timeout(TIME_FOR_HELLO, frames.next()).await {
        Ok(Some(Ok(frame))) => frame,
        Ok(Some(Err(error))) => return Err(("bad_frame", error.to_string(), Codec::Cbor)),
        Ok(None) | Err(_) => return Err(("timeout", "no hello came".to_owned(), Codec::Cbor)),
    };
    let refuse = |code, message: &str| Err((code, message.to_owned(), frame.codec()));
    let is_own_user =
        frames.get_ref().as_ref().peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw());
    let is_right = |token: &str| engine.settings.join_token.as_ref().is_some_and(|own| own.matches(token));
    match frame.read(engine.settings.frames) {
        _ if !is_own_user => refuse("unauthorized", "the socket is private to its user"),
        Ok(Incoming::Control(Control::Hello(hello))) if hello.token.as_deref().is_some_and(is_right) => {
            hello.agree(frame.codec()).or_else(|cause| refuse("bad_frame", &format!("the hello does not fit: {cause}")))
        }
        Ok(_) => refuse("unauthorized", "the first envelope must be a hello with the pool's join token"),
        Err(rejection) => refuse("bad_frame", &rejection.error.to_string()),
    }
}

pub(super) async fn serve(mut stream: UnixStream, engine: Arc<Engine>, closed: CancellationToken) {
    let (reader, mut writer) = stream.split();
    let mut frames = FramedRead::new(reader, FrameCodec::new(Limits::default().with_bytes(handshake::LONGEST_FRAME)));
    let codec = match closed.run_until_cancelled(greet(&mut frames, &engine)).await {
        Some(Ok(codec)) => codec,
        Some(Err((code, message, codec))) => return turn_away(writer.as_ref(), code, &message, codec),
        None => return,
    };
    let limits = engine.settings.frames;
    *frames.decoder_mut() = FrameCodec::new(limits);
    let hello = Hello {
        pid: Some(process::id()),
        max_frame_bytes: Some(limits.bytes),
        ..Hello::new(&[codec], engine.jobs.names())
    };
    let (sender, mut replies) = mpsc::unbounded_channel();
    let unsent = Control::Hello(hello).to_frame(codec).as_bytes().into();
    let mut client = Client {
        engine,
        peer: Peer::new(),
        places: HashMap::default(),
        sender,
        requests: 0,
        in_flight: 0,
        bytes_in_flight: 0,
        unsent,
    };

    let mut has_said_all = false;
    while client.unsent.len() < UNSENT_BYTES_TO_GIVE_UP.saturating_add(limits.bytes) {
        if has_said_all
            && (client.in_flight == 0 && client.unsent.is_empty()
                || has_hung_up(writer.as_ref(), Some(&Default::default())))
        {
            return;
        }
        release(frames.read_buffer_mut());
        let may_read = !has_said_all && client.is_within_its_share();
        tokio::select! {
            biased;
            Some(reply) = replies.recv() => client.add(reply),
            () = closed.cancelled() => {
                _ = timeout(TIME_FOR_LAST_REPLIES, writer.write_all(&client.unsent)).await;
                return;
            }
            written = writer.write_buf(&mut client.unsent), if !client.unsent.is_empty() => match written {
                Ok(_) if client.unsent.is_empty() => client.unsent = BytesMut::new(),
                Ok(_) => {}
                Err(_) => return,
            },
            frame = frames.next(), if may_read => match frame {
                Some(Ok(frame)) => client.take(frame).await,
                // After a bad header, the next frame cannot be found.
                Some(Err(StreamError::Frame(error))) => {
                    client.unsent.extend_from_slice(error_frame(None, (&error).into(), codec, limits).as_bytes());
                    has_said_all = true;
                }
                None | Some(Err(StreamError::Io(_))) => has_said_all = true,
            },
            () = sleep(BETWEEN_CHECKS), if !may_read => {
                if has_hung_up(writer.as_ref(), Some(&Default::default())) {
                    return;
                }
            }
        }
    }
}

/// Dropping it cancels the client's jobs that still wait.
struct Client {
    engine: Arc<Engine>,
    peer: Peer,
    /// With the number of the request, since an id may be used again once it has been answered.
    places: HashMap<Id, (u64, Place)>,
    sender: mpsc::UnboundedSender<Reply>,
    requests: u64,
    in_flight: usize,
    bytes_in_flight: usize,
    unsent: BytesMut,
}

enum Taken {
    Request(Option<(Id, Place)>),
    Cancel { id: Id, leave: bool },
}

impl Client {
    /// Half of the queue is left for others.
    fn is_within_its_share(&self) -> bool {
        let queue = &self.engine.settings.queue;
        self.in_flight <= (queue.jobs / 2).clamp(LEAST_IN_FLIGHT, MOST_IN_FLIGHT)
            && self.bytes_in_flight <= queue.bytes / 2
            && self.unsent.len() < MOST_UNSENT_BYTES
    }

    async fn take(&mut self, frame: Frame) {
        self.requests += 1;
        let (engine, sender, request, frame) =
            (self.engine.clone(), self.sender.clone(), self.requests, frame.sent_by(&self.peer));
        let request_len = frame.as_bytes().len();
        let is_long = request_len > LONGEST_DECODED_INLINE;
        let admit = move || {
            let incoming = frame.read(engine.settings.frames);
            let id = match &incoming {
                Ok(Incoming::Control(Control::Cancel { id, leave })) => {
                    return Taken::Cancel { id: id.clone(), leave: *leave };
                }
                Ok(Incoming::Envelope(Envelope::Submit(submit), _)) => Some(submit.id.clone()),
                _ => None,
            };
            let answered = id.clone();
            let reply = ReplyBy::Callback(Box::new(move |frame, _| {
                _ = sender.send(Reply { id: answered, request, request_len, frame })
            }));
            Taken::Request(id.zip(Request::new(engine, &frame, reply).admit(incoming).map(|admitted| admitted.place)))
        };
        match if is_long { spawn_blocking(admit).await.expect("admission contains user code") } else { admit() } {
            Taken::Request(admitted) => {
                self.in_flight += 1;
                self.bytes_in_flight += request_len;
                self.places.extend(admitted.map(|(id, place)| (id, (request, place))));
            }
            Taken::Cancel { id, leave } => {
                let departure = if leave { Departure::Dropped } else { Departure::Cancelled };
                self.places.get(&id).into_iter().for_each(|&(_, place)| self.engine.leave(place, departure));
            }
        }
        // Frames that are buffered already would otherwise keep the other clients waiting.
        consume_budget().await;
    }

    fn add(&mut self, Reply { id, request, request_len, frame }: Reply) {
        self.in_flight -= 1;
        self.bytes_in_flight -= request_len;
        if let Some(id) = id.filter(|id| self.places.get(id).is_some_and(|(latest, _)| *latest == request)) {
            self.places.remove(&id);
        }
        self.unsent.extend_from_slice(frame.as_bytes());
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        for &(_, place) in self.places.values() {
            match place {
                Place::Job(ticket) => _ = self.engine.update(|queue| queue.withdraw(ticket, Interruption::Cancelled)),
                Place::Key(_) => self.engine.leave(place, Departure::Dropped),
            }
        }
    }
}
