//! Keys as the ledger holds them.

/// 128 bits of a cryptographic hash: a key of any length costs the same, and no client can
/// make its key collide with another's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct KeyDigest(pub(crate) [u8; 16]);

impl KeyDigest {
    pub(crate) fn of(text: &[u8]) -> Self {
        Self::truncate(blake3::hash(text))
    }

    /// This key within a scope. The keyed mode keeps it apart from every unscoped key.
    pub(crate) fn within(self, scope: KeyDigest) -> Self {
        let mut secret = [0; 32];
        secret[..16].copy_from_slice(&scope.0);
        Self::truncate(blake3::keyed_hash(&secret, &self.0))
    }

    /// This key among those of another `kind` than a job's, whatever scope a job's is given.
    pub(crate) fn apart(self, kind: &str) -> Self {
        Self::truncate(blake3::derive_key(kind, &self.0).into())
    }

    fn truncate(hash: blake3::Hash) -> Self {
        KeyDigest(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

/// One submission under a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KeyedCaller {
    pub(crate) number: u64,
    pub(crate) key: KeyDigest,
}
