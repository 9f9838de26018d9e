//! The script's operations and their replies, which are made of byte strings.
//!
//! They cross as MessagePack, which the script reads and writes far faster than it does arguments and arrays.
//! A long string goes beside it, and its index takes its place.

use std::str::FromStr;
use std::time::Duration;
use std::vec;

use bytes::Bytes;
use rmp::decode::{read_array_len, read_int, read_str_len};
use rmp::encode::{write_array_len, write_str_len, write_uint};

use crate::ledger::KeyDigest;
use crate::wire::stored;
use crate::{Error, Failure};

/// Lua counts in doubles, which hold this and sums of it exactly.
const LARGEST_NUMBER: u128 = 1 << 48;
const LONGEST_PACKED: usize = 1024;

#[derive(Clone)]
pub(super) struct Operation {
    /// Its name, and whatever it is likely to have in common with others.
    terms: Vec<u8>,
    id: KeyDigest,
    value: Bytes,
}

const INFALLIBLE: &str = "a Vec takes any write";

fn write_field(packed: &mut Vec<u8>, field: &[u8]) {
    write_str_len(packed, field.len() as u32).expect(INFALLIBLE);
    packed.extend_from_slice(field);
}

/// Gives the MessagePack, and the long values that go after it.
pub(super) fn pack<'a>(operations: impl ExactSizeIterator<Item = &'a Operation>) -> (Vec<u8>, Vec<&'a [u8]>) {
    let (mut batch, mut long) = (Vec::new(), Vec::new());
    write_array_len(&mut batch, 3 * operations.len() as u32).expect(INFALLIBLE);
    for Operation { terms, id, value } in operations {
        write_field(&mut batch, terms);
        write_field(&mut batch, &id.0);
        if value.len() <= LONGEST_PACKED {
            write_field(&mut batch, value);
        } else {
            long.push(&value[..]);
            write_uint(&mut batch, long.len() as u64).expect(INFALLIBLE);
        }
    }
    (batch, long)
}

/// `parts` is the MessagePack, and then the long values.
pub(super) fn unpack(parts: &[Bytes]) -> Option<Vec<Reply>> {
    let rest = &mut &parts.first()?[..];
    (0..read_array_len(rest).ok()?).map(|_| read_reply(rest, parts)).collect()
}

fn read_reply(rest: &mut &[u8], parts: &[Bytes]) -> Option<Reply> {
    let field = |rest: &mut &[u8]| {
        let whole = *rest;
        if let Ok(len) = read_str_len(rest) {
            return Some(parts[0].slice_ref(rest.split_off(..len as usize)?));
        }
        *rest = whole;
        parts.get(read_int::<usize, _>(rest).ok()?).cloned()
    };
    Some(Reply((0..read_array_len(rest).ok()?).map(|_| field(rest)).collect::<Option<Vec<_>>>()?.into_iter()))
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
        Operation { terms: Vec::with_capacity(64), id: KeyDigest::default(), value: Bytes::new() }.with(name)
    }

    pub(super) fn len(&self) -> usize {
        self.terms.len() + self.value.len()
    }

    pub(super) fn renew(id: KeyDigest, token: &str, starts: bool) -> Self {
        Operation::new("renew").id(id).with(token).flag(starts)
    }

    pub(super) fn with(mut self, term: impl AsRef<[u8]>) -> Self {
        write_field(&mut self.terms, term.as_ref());
        self
    }

    pub(super) fn id(self, id: KeyDigest) -> Self {
        Operation { id, ..self }
    }

    pub(super) fn value(self, value: Bytes) -> Self {
        Operation { value, ..self }
    }

    pub(super) fn flag(self, is_set: bool) -> Self {
        self.with(if is_set { "1" } else { "" })
    }
}

#[derive(Default)]
pub(super) struct Reply(vec::IntoIter<Bytes>);

/// What has become of a key or a durable job.
pub(crate) enum Record {
    /// With the time after which its lease would have lapsed, if it depends on one.
    UnderWay(Option<Duration>),
    Ended(Result<Bytes, Error>),
    Unknown,
}

impl Reply {
    /// One that stands alone, such as an announcement. It is empty if it is malformed.
    pub(super) fn read(packed: Bytes) -> Self {
        let parts = [packed];
        read_reply(&mut &parts[0][..], &parts).unwrap_or_default()
    }

    pub(super) fn is(&self, word: &str) -> bool {
        self.0.as_slice().first().is_some_and(|first| first == word.as_bytes())
    }

    pub(super) fn has_more(&self) -> bool {
        self.0.len() > 0
    }

    pub(super) fn bytes(&mut self) -> Bytes {
        self.0.next().unwrap_or_default()
    }

    pub(super) fn flag(&mut self) -> bool {
        !self.bytes().is_empty()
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
        let unavailable = |cause: &str| Error::Unavailable { cause: cause.to_owned() };
        match () {
            () if self.is("reused") => Err(Error::KeyReused),
            () if self.is("claimed") => Err(unavailable("its key is held by a job that a replica has yet to start")),
            () if self.is("out_of_memory") => Err(unavailable("Redis has reached its maxmemory")),
            () if self.is("ledger_full") => Err(Error::LedgerFull),
            () if self.is("queue_full") => Err(Error::QueueFull { retry_after: Duration::from_secs(5) }),
            () => Ok(self),
        }
    }

    pub(super) fn record(mut self) -> Record {
        match &self.bytes()[..] {
            b"held" => return Record::UnderWay(self.duration()),
            b"ended" => {}
            _ => return Record::Unknown,
        }
        let (code, started, envelope) = (self.text(), self.flag(), self.bytes());
        let message = "it keeps killing its replica".to_owned();
        Record::Ended(match code.as_str() {
            "" if envelope.is_empty() => Err(Error::KeySpent(None)),
            "" => Ok(envelope),
            "outcome_unknown" => Err(Error::OutcomeUnknown),
            _ => Ok(stored::failure((&Failure { code, message, started }.into_error()).into())),
        })
    }
}
