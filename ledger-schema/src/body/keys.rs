//! Events that change which keys count. Each is critical, and names the one before it, so that whoever knows the
//! last can find them all without reading the log.

use std::{collections::BTreeSet, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{KeyId, Note, PrivateKey, PublicKey, VerifierKey};

/// What a key may do. The founder's starts with every role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Role {
    /// Add, rotate and revoke keys.
    Admin,
    /// Sign checkpoints.
    Log,
    /// Sign all other events.
    Operator,
    /// Sign the verdicts of replays, and assertions.
    Auditor,
}

impl Role {
    /// Every role.
    pub const ALL: &[Self] = &[Self::Admin, Self::Log, Self::Operator, Self::Auditor];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Admin => "admin",
            Self::Log => "log",
            Self::Operator => "operator",
            Self::Auditor => "auditor",
        })
    }
}

record! {
    /// An admin admitted a key. It counts from the next event on.
    KeyAdded {
        /// The key.
        pub key: PublicKey,
        /// Whose it is, for people.
        pub name: String,
        /// What it may do.
        pub roles: BTreeSet<Role>,
        /// The index of the last event that changed the keys, or 0.
        pub previous: u64,
    }
}

record! {
    /// A key's holder, or an admin, replaced it by another with the same name and roles.
    KeyRotated {
        /// The key that counts for no later event.
        pub from: KeyId,
        /// The key that counts from the next event on.
        pub to: PublicKey,
        /// A signed note, by `to`, which shows that one holder had both keys. It changes no rule.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consent: Option<String>,
        /// The index of the last event that changed the keys, or 0.
        pub previous: u64,
    }
}

impl KeyRotated {
    const CONSENTER: &str = "stagelog";

    /// The [`consent`](Self::consent) of `to`.
    pub fn consent(from: KeyId, to: &PrivateKey) -> String {
        let note = Note::new(&Self::consent_text(from)).and_then(|note| note.sign(Self::CONSENTER, to));
        note.expect("its text and name are plain").to_string()
    }

    /// Whether the holder of `to` has said that `from` was theirs. Anyone can rotate to another's public key.
    pub fn has_consent(&self) -> bool {
        let key = VerifierKey::new(Self::CONSENTER, self.to).expect("the name is plain");
        let note = self.consent.as_ref().and_then(|text| text.parse::<Note>().ok());
        note.is_some_and(|note| note.verify(&key) == Ok(&Self::consent_text(self.from)))
    }

    fn consent_text(from: KeyId) -> String {
        format!("this key succeeds {from}\n")
    }
}

record! {
    /// An admin ended a key. What it signed before stays valid.
    KeyRevoked {
        /// The key that counts for no later event.
        pub keyid: KeyId,
        /// Why, for people.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// The index of the last event that changed the keys, or 0.
        pub previous: u64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_new_key_can_consent_to_succeed_this_very_key() {
        let old = PrivateKey::from_seed([1; 32]);
        let new = PrivateKey::from_seed([2; 32]);
        let has_consent = |consent: Option<String>| {
            let rotated = KeyRotated::builder().from(old.public().id()).to(new.public()).previous(0);
            rotated.maybe_consent(consent).build().has_consent()
        };
        assert!(has_consent(Some(KeyRotated::consent(old.public().id(), &new))));
        assert!(!has_consent(Some(KeyRotated::consent(old.public().id(), &old))));
        assert!(!has_consent(Some(KeyRotated::consent(new.public().id(), &new))));
        assert!(!has_consent(None));
    }
}
