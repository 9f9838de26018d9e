//! Envelopes to and from frames.

use std::fmt::{self, Debug};
use std::io::Write;

use bytes::Bytes;
use serde::Serialize;

use super::fields::Fields;
use super::header::{HEADER_LEN, Header, reply_codec};
use super::sink::{Area, Sink, Sunk};
use super::{Codec, Control, Envelope, Id, Limits, Payload, Peer, bad_frame};
use crate::Error;

/// The bytes of one envelope's frame, and of the raw frame after it if it is marked `raw`.
///
/// As a message to the pool address it runs the job that it names. The answer is always a frame:
/// a result or an error, in the request's codec.
#[derive(Clone)]
pub struct Frame {
    bytes: Bytes,
    pub(super) peer: Option<Peer>,
    /// For a `shared` envelope that has just been written, the length of the frame that it stands for.
    pub(crate) shared_len: usize,
}

impl actix::Message for Frame {
    type Result = Frame;
}

/// A frame that could not be decoded.
pub(crate) struct Rejection {
    /// The sender's id, if it could be read.
    pub(crate) id: Option<Id>,
    pub(crate) error: Error,
}

pub(crate) enum Incoming {
    /// With an error's payload, or any other's directions.
    Envelope(Envelope, Option<Payload>),
    Control(Control),
}

impl Frame {
    /// Bytes as they were received. They are checked when they are decoded.
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Frame { bytes: bytes.into(), peer: None, shared_len: 0 }
    }

    /// Encodes an envelope. Give binary data as `Bytes`: serde writes a `Vec<u8>` as an array of
    /// numbers, at twice the size.
    ///
    /// # Errors
    ///
    /// `bad_frame` if the payload cannot be serialized in `codec`, and `too_large` past 4 GiB.
    pub fn encode<P: Serialize>(envelope: &Envelope<P>, codec: Codec) -> Result<Frame, Error> {
        Frame::write(&envelope.written(), codec, Limits::NONE, None)
    }

    /// Encodes an envelope whose payload follows it as it is, in a raw frame.
    ///
    /// # Errors
    ///
    /// `too_large` past 4 GiB.
    pub fn encode_raw<P: AsRef<[u8]>>(envelope: &Envelope<P>, codec: Codec) -> Result<Frame, Error> {
        Frame::write_raw(envelope, codec, Limits::NONE)
    }

    pub(super) fn write_raw<P: AsRef<[u8]>>(
        envelope: &Envelope<P>,
        codec: Codec,
        limits: Limits,
    ) -> Result<Frame, Error> {
        let (written, raw) = envelope.written().detach_payload();
        let head = Frame::write(&written, codec, limits, None)?;
        let Some(raw) = raw.map(AsRef::as_ref) else { return Ok(head) };
        Ok(Frame::new([head.as_bytes(), &Header { codec: None, body_len: raw.len() }.write(limits)?, raw].concat()))
    }

    /// If the frame goes into `area`, this gives the `shared` envelope that says so.
    pub(super) fn write(
        written: &impl Serialize,
        codec: Codec,
        limits: Limits,
        area: Option<&dyn Area>,
    ) -> Result<Frame, Error> {
        let mut sink = Sink::new(area);
        sink.write_all(&[0; HEADER_LEN]).expect("a sink takes any bytes");
        codec
            .encode(written, &mut sink)
            .map_err(|cause| bad_frame(format!("the payload cannot be encoded: {cause}")))?;
        let header = Header { codec: Some(codec), body_len: sink.len() - HEADER_LEN }.write(limits)?;
        Ok(match sink.finish(&header) {
            Sunk::InArea(len) => Frame { shared_len: len, ..Control::Shared { len }.to_frame(codec) },
            // Spare capacity would escape the ledger's budget.
            Sunk::Here(bytes) => Frame::new(bytes.into_boxed_slice()),
        })
    }

    /// Decodes the envelope, within the default [`Limits`].
    ///
    /// # Errors
    ///
    /// `bad_frame` or `too_large`, with the cause.
    pub fn decode(&self) -> Result<Envelope, Error> {
        self.decode_within(Limits::default())
    }

    /// Decodes the envelope, within `limits`.
    ///
    /// # Errors
    ///
    /// `bad_frame` or `too_large`, with the cause.
    pub fn decode_within(&self, limits: Limits) -> Result<Envelope, Error> {
        match self.read(limits).map_err(|rejection| rejection.error)? {
            Incoming::Envelope(envelope, _) => Ok(envelope),
            Incoming::Control(_) => Err(bad_frame("the envelope manages a connection, and is not about a job")),
        }
    }

    pub(crate) fn read(&self, limits: Limits) -> Result<Incoming, Rejection> {
        let anonymous = |error| Rejection { id: None, error };
        let (header, body, rest) = first_frame(&self.bytes, limits).map_err(anonymous)?;
        let codec = header.codec.ok_or_else(|| anonymous(bad_frame("a raw frame has no envelope before it")))?;
        let (fields, split) = Fields::split(codec, body, limits);
        split
            .and_then(|()| raw_payload(rest, fields.is_raw()?, limits))
            .and_then(|raw| fields.incoming(&self.bytes, body, raw.map(|raw| self.bytes.slice_ref(raw))))
            .map_err(|error| Rejection { id: fields.id(), error })
    }

    /// The codec to answer in, even if the frame is bad.
    pub(crate) fn codec(&self) -> Codec {
        reply_codec(&self.bytes)
    }

    /// Marks the frame as coming from `peer`, for the pool address.
    pub fn sent_by(self, peer: &Peer) -> Self {
        Frame { peer: Some(peer.clone()), ..self }
    }

    /// The frame as it goes on the wire.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The frame as it goes on the wire.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }
}

/// The first frame's header and body, and the bytes after it.
fn first_frame(bytes: &[u8], limits: Limits) -> Result<(Header, &[u8], &[u8]), Error> {
    let header = Header::read(bytes, limits)?
        .ok_or_else(|| bad_frame(format!("truncated frame: {} of the header's {HEADER_LEN} bytes", bytes.len())))?;
    let after_header = &bytes[HEADER_LEN..];
    let (body, rest) = after_header.split_at_checked(header.body_len).ok_or_else(|| {
        bad_frame(format!("truncated frame: {} of the body's {} bytes", after_header.len(), header.body_len))
    })?;
    Ok((header, body, rest))
}

/// Checks what follows an envelope's frame: its raw frame if it `is_raw`, and nothing more.
fn raw_payload(rest: &[u8], is_raw: bool, limits: Limits) -> Result<Option<&[u8]>, Error> {
    let missing = || bad_frame("the envelope is marked raw, but no raw frame follows it");
    let (raw, trailing) = match is_raw {
        false => (None, rest),
        true if rest.is_empty() => return Err(missing()),
        true => match first_frame(rest, limits)? {
            (Header { codec: None, .. }, body, trailing) => (Some(body), trailing),
            _ => return Err(missing()),
        },
    };
    match trailing.len() {
        0 => Ok(raw),
        extra => Err(bad_frame(format!("{extra} trailing bytes follow the frame"))),
    }
}

impl Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame").field("len", &self.bytes.len()).finish_non_exhaustive()
    }
}
