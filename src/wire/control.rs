//! The envelopes that manage a connection, to a worker process or from an attached one.

use serde::{Deserialize, Serialize};

use super::{Codec, Frame, Id, Limits, VERSION};

pub(super) const TYPES: [&str; 6] = ["hello", "ready", "cancel", "shared", "look", "close"];

/// Far more than any needs, for serde buffers them whole.
pub(super) const LONGEST: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Control {
    Hello(Hello),
    /// The worker has built its state.
    Ready,
    Cancel {
        id: Id,
        /// Only this caller leaves, so a keyed job goes on for its others.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        leave: bool,
    },
    /// The next frame is the first `len` bytes of the sender's area of the shared memory.
    Shared {
        len: usize,
    },
    /// The worker has put a frame in its ring while the pool slept.
    Look,
    /// The worker is to drop its state and exit.
    Close,
}

/// A newcomer's offer, or the pool's answer with what it has chosen.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Hello {
    /// Empty stands for the version and the codec of the frame itself.
    pub(crate) versions: Vec<u64>,
    pub(crate) codecs: Vec<u64>,
    pub(crate) jobs: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) features: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_frame_bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stack_size: Option<usize>,
}

impl Hello {
    pub(crate) fn new(codecs: &[Codec], jobs: Vec<String>) -> Hello {
        let codecs = codecs.iter().map(|codec| codec.byte().into()).collect();
        Hello { versions: vec![VERSION.into()], codecs, jobs, ..Hello::default() }
    }

    /// The codec to use with the sender of this hello, which came in `own_codec`.
    pub(crate) fn agree(&self, own_codec: Codec) -> Result<Codec, String> {
        if !self.versions.is_empty() && !self.versions.contains(&VERSION.into()) {
            return Err(format!("it speaks the versions {:?}, and this side only {VERSION}", self.versions));
        }
        let is_offered = |codec: &Codec| self.codecs.is_empty() || self.codecs.contains(&codec.byte().into());
        let chosen = [own_codec, Codec::Cbor, Codec::Json].into_iter().find(is_offered);
        chosen.ok_or_else(|| format!("it offers the codecs {:?}, and needs 3 (CBOR) or 0 (JSON)", self.codecs))
    }
}

impl Control {
    pub(crate) fn to_frame(&self, codec: Codec) -> Frame {
        Frame::write(self, codec, Limits::NONE, None).expect("a control envelope always encodes")
    }
}
