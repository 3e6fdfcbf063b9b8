//! Follows keys through their rotations, so that a policy can speak of the people who hold them.

use std::collections::BTreeSet;

use ledger_schema::KeyId;

use super::file::NamedKey;
use crate::store::ledger::Keyring;

pub struct KeyHolders<'a> {
    pub keyring: &'a Keyring,
    /// The keys that have signed their own rotations.
    pub self_rotated: &'a BTreeSet<KeyId>,
}

impl KeyHolders<'_> {
    fn successor(&self, key: KeyId) -> Option<KeyId> {
        self.keyring.member(key)?.successor
    }

    /// Returns the latest key of the one who holds `key`, which is the same for all of that one's keys.
    pub fn holder(&self, mut key: KeyId) -> KeyId {
        // No key is admitted twice, so this comes to an end.
        while let Some(successor) = self.successor(key) {
            key = successor;
        }
        key
    }

    /// Returns the key among `named` that is `key`, or that has rotated itself to it.
    pub fn vouching<'k>(&self, named: &'k [NamedKey], key: KeyId) -> Option<&'k NamedKey> {
        named.iter().find(|named| self.vouches_for(named.id, key))
    }

    /// An admin can rotate anyone's key to one of the admin's own, so such a rotation is not followed.
    fn vouches_for(&self, mut trusted: KeyId, key: KeyId) -> bool {
        while trusted != key {
            match self.successor(trusted) {
                Some(successor) if self.self_rotated.contains(&trusted) => trusted = successor,
                _ => return false,
            }
        }
        true
    }

    pub fn is_revoked(&self, key: KeyId) -> bool {
        self.keyring.member(self.holder(key)).is_some_and(|member| member.ended.is_some())
    }
}
