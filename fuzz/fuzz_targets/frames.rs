//! Any bytes as a frame, as the body of one, and as a stream.

#![no_main]

use std::collections::BTreeMap;

use actix_workpool::wire::{Codec, Envelope, Frame, FrameCodec, Limits, Payload, SubmitEnvelope};
use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use tokio_util::codec::Decoder;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Typed {
    Unit,
    Pair(u8, Option<i64>),
    Fields { text: String, bytes: Bytes, more: Vec<Typed> },
    Table(BTreeMap<String, (bool, char)>),
}

fn read_payload(payload: &Payload) {
    _ = (payload.decode::<ciborium::Value>(), payload.decode::<serde_json::Value>(), payload.decode::<Vec<f32>>());
    let Ok(typed) = payload.decode::<Typed>() else { return };
    for codec in [Codec::Cbor, Codec::Json] {
        let again = Frame::encode(&SubmitEnvelope::new(1, "job", &typed).into(), codec).unwrap().decode();
        match again {
            Ok(Envelope::Submit(submit)) => assert_eq!(submit.payload.decode::<Typed>().as_ref(), Ok(&typed)),
            // JSON writes bytes as an array, which is one level more.
            other => assert!(codec == Codec::Json && other.is_err()),
        }
    }
}

fn read_frame(frame: Frame) {
    match frame.decode() {
        Ok(Envelope::Submit(SubmitEnvelope { payload, .. }) | Envelope::Result { payload, .. }) => {
            read_payload(&payload)
        }
        Ok(_) => {}
        Err(error) => assert!(["bad_frame", "too_large"].contains(&error.code()) && error.to_string().len() < 2000),
    }
}

/// The frames that come before the stream's first error.
fn cut(stream: &[u8], chunk_len: usize) -> Vec<Bytes> {
    let (mut codec, mut buffer, mut frames) = (FrameCodec::new(Limits::default()), BytesMut::new(), Vec::new());
    for chunk in stream.chunks(chunk_len) {
        buffer.extend_from_slice(chunk);
        while let Some(decoded) = codec.decode(&mut buffer).transpose() {
            let Ok(frame) = decoded else { return frames };
            frames.push(frame.into_bytes());
        }
    }
    frames
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let framed = |codec: u8| [&[1, codec], &(input.len() as u32).to_le_bytes()[..], input].concat();
    for bytes in [input.to_vec(), framed(0), framed(3)] {
        read_frame(Frame::new(bytes));
    }
    assert_eq!(cut(input, 1), cut(input, usize::MAX));
});
