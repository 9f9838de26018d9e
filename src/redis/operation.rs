//! The script's operations and their replies, which are both lists of byte strings.
//!
//! They cross as MessagePack, which the script reads and writes far faster than it does arguments and arrays.

use std::str::FromStr;
use std::time::Duration;
use std::vec;

use bytes::Bytes;
use rmp::decode::{read_array_len, read_str_len};
use rmp::encode::{write_array_len, write_str_len};

use crate::ledger::KeyDigest;
use crate::wire::stored;
use crate::{Error, Failure};

/// Lua counts in doubles, which hold this and sums of it exactly.
const LARGEST_NUMBER: u128 = 1 << 48;

#[derive(Clone)]
pub(super) struct Operation {
    fields: u32,
    packed: Vec<u8>,
}

const INFALLIBLE: &str = "a Vec takes any write";

pub(super) fn pack<'a>(operations: impl ExactSizeIterator<Item = &'a Operation>) -> Vec<u8> {
    let mut batch = Vec::new();
    write_array_len(&mut batch, operations.len() as u32).expect(INFALLIBLE);
    for Operation { fields, packed } in operations {
        write_array_len(&mut batch, *fields).expect(INFALLIBLE);
        batch.extend_from_slice(packed);
    }
    batch
}

pub(super) fn unpack(packed: Bytes) -> Option<Vec<Reply>> {
    let field = |rest: &mut &[u8]| {
        let len = read_str_len(rest).ok()?;
        Some(packed.slice_ref(rest.split_off(..len as usize)?))
    };
    let reply = |rest: &mut &[u8]| (0..read_array_len(rest).ok()?).map(|_| field(rest)).collect::<Option<Vec<_>>>();
    let rest = &mut &packed[..];
    (0..read_array_len(rest).ok()?).map(|_| Some(Reply(reply(rest)?.into_iter()))).collect()
}

pub(super) fn number(value: impl TryInto<u128>) -> String {
    value.try_into().map_or(LARGEST_NUMBER, |value| value.min(LARGEST_NUMBER)).to_string()
}

/// Rounded up, so that no time becomes none.
pub(super) fn millis(duration: Duration) -> String {
    number(duration.as_nanos().div_ceil(1_000_000))
}

impl Operation {
    pub(super) fn new(name: &'static str) -> Self {
        Operation { fields: 0, packed: Vec::with_capacity(128) }.with(name)
    }

    pub(super) fn len(&self) -> usize {
        self.packed.len()
    }

    pub(super) fn renew(id: KeyDigest, token: &str, starts: bool) -> Self {
        Operation::new("renew").id(id).with(token).flag(starts)
    }

    pub(super) fn with(mut self, field: impl AsRef<[u8]>) -> Self {
        write_str_len(&mut self.packed, field.as_ref().len() as u32).expect(INFALLIBLE);
        self.packed.extend_from_slice(field.as_ref());
        self.fields += 1;
        self
    }

    pub(super) fn id(self, id: KeyDigest) -> Self {
        self.with(id.0)
    }

    pub(super) fn flag(self, is_set: bool) -> Self {
        self.with(if is_set { "1" } else { "" })
    }
}

pub(super) struct Reply(vec::IntoIter<Bytes>);

/// What has become of a key or a durable job.
pub(crate) enum Record {
    /// With the time after which its lease would have lapsed, if it depends on one.
    UnderWay(Option<Duration>),
    Ended(Result<Bytes, Error>),
    Unknown,
}

impl Reply {
    pub(super) fn is(&self, word: &str) -> bool {
        self.0.as_slice().first().is_some_and(|first| first == word.as_bytes())
    }

    pub(super) fn has_more(&self) -> bool {
        self.0.len() > 0
    }

    pub(super) fn bytes(&mut self) -> Bytes {
        self.0.next().unwrap_or_default()
    }

    pub(super) fn text(&mut self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }

    pub(super) fn number<N: FromStr>(&mut self) -> Option<N> {
        str::from_utf8(&self.bytes()).ok()?.parse().ok()
    }

    pub(super) fn duration(&mut self) -> Option<Duration> {
        self.number().map(Duration::from_millis)
    }

    pub(super) fn id(&mut self) -> KeyDigest {
        KeyDigest(self.bytes()[..].try_into().unwrap_or_default())
    }

    /// Passes on any reply but a refusal.
    pub(super) fn accepted(self) -> Result<Reply, Error> {
        match () {
            () if self.is("reused") => Err(Error::KeyReused),
            () if self.is("ledger_full") => Err(Error::LedgerFull),
            () if self.is("queue_full") => Err(Error::QueueFull { retry_after: Duration::from_secs(5) }),
            () => Ok(self),
        }
    }

    pub(super) fn record(mut self) -> Record {
        match self.text().as_str() {
            "held" => return Record::UnderWay(self.duration()),
            "ended" => {}
            _ => return Record::Unknown,
        }
        let (code, started, envelope) = (self.text(), !self.bytes().is_empty(), self.bytes());
        let message = "it keeps killing its replica".to_owned();
        Record::Ended(match code.as_str() {
            "" if envelope.is_empty() => Err(Error::KeySpent(None)),
            "" => Ok(envelope),
            "outcome_unknown" => Err(Error::OutcomeUnknown),
            _ => Ok(stored::failure((&Failure { code, message, started }.into_error()).into())),
        })
    }
}
