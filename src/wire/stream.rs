//! Frames over a byte stream.

use std::io;

use bytes::BytesMut;
use tokio_util::codec::{Decoder, Encoder};

use super::fields::Fields;
use super::header::{HEADER_LEN, Header};
use super::{Frame, Limits, bad_frame};
use crate::Error;

/// Cuts a byte stream into [`Frame`]s and writes them back, for `tokio_util::codec::Framed`.
///
/// An envelope marked raw comes out together with its raw frame. A frame with a bad body comes
/// out like any other, since the stream can go on after it; a bad header ends the stream. Memory
/// follows the bytes received, not the length that a header declares.
#[derive(Clone, Debug, Default)]
pub struct FrameCodec {
    limits: Limits,
    /// The length of the envelope's frame at the front of the buffer, while its raw frame arrives.
    awaiting_raw: Option<usize>,
    has_no_raw_frames: bool,
}

impl FrameCodec {
    /// A codec that holds frames to `limits`. [`FrameCodec::default`] has the default ones.
    pub fn new(limits: Limits) -> Self {
        FrameCodec { limits, awaiting_raw: None, has_no_raw_frames: false }
    }

    /// For a stream that has no raw frames, which saves scanning each envelope for its mark.
    pub(crate) fn without_raw_frames(limits: Limits) -> Self {
        FrameCodec { has_no_raw_frames: true, ..FrameCodec::new(limits) }
    }

    fn is_marked_raw(&self, header: Header, frame: &[u8]) -> bool {
        header.codec.is_some_and(|codec| Fields::split(codec, &frame[HEADER_LEN..], self.limits).0.is_raw() == Ok(true))
    }

    /// The length of the first message in `buffer`, once all of it is there.
    fn message_len(&mut self, buffer: &[u8]) -> Result<Option<usize>, Error> {
        let envelope_len = match self.awaiting_raw {
            Some(len) => len,
            None => {
                let Some(header) = Header::read(buffer, self.limits)? else { return Ok(None) };
                let Some(frame) = buffer.get(..header.frame_len()) else { return Ok(None) };
                if self.has_no_raw_frames || !self.is_marked_raw(header, frame) {
                    return Ok(Some(frame.len()));
                }
                *self.awaiting_raw.insert(frame.len())
            }
        };
        Ok(match Header::read(&buffer[envelope_len..], self.limits)? {
            None => None,
            Some(Header { codec: Some(_), .. }) => Some(envelope_len),
            Some(raw) => Some(envelope_len.saturating_add(raw.frame_len())).filter(|&len| len <= buffer.len()),
        })
    }
}

impl Decoder for FrameCodec {
    type Item = Frame;
    type Error = StreamError;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>, StreamError> {
        let Some(len) = self.message_len(buffer)? else { return Ok(None) };
        self.awaiting_raw = None;
        Ok(Some(Frame::new(buffer.split_to(len))))
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>, StreamError> {
        match self.decode(buffer)? {
            None if !buffer.is_empty() => {
                Err(bad_frame(format!("truncated frame: the stream ended after {} bytes of it", buffer.len())).into())
            }
            frame => Ok(frame),
        }
    }
}

impl Encoder<Frame> for FrameCodec {
    type Error = StreamError;

    fn encode(&mut self, frame: Frame, buffer: &mut BytesMut) -> Result<(), StreamError> {
        buffer.extend_from_slice(frame.as_bytes());
        Ok(())
    }
}

/// Why a stream of frames ended.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StreamError {
    /// The stream itself failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A header was `bad_frame` or `too_large`, so the next frame cannot be found.
    #[error(transparent)]
    Frame(#[from] Error),
}
