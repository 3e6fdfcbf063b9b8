//! Making events: a draft is linked into its chain, then signed.

use serde_json::value::RawValue;

use crate::{
    Body, ChainId, Digest, Entry, Event, FORMAT_VERSION, KeyId, LedgerId, ObjectRef, ObjectType, PrivateKey,
    RunId, StageName, Time,
    body::{BodyError, KeyAdded, KeyRevoked, KeyRotated, LedgerCreated},
    canonical::{self, CanonicalError},
    dsse,
    entry::MAX_EVENT_BYTES,
    merkle::TreeHead,
};

/// A longer body is detached. This leaves room in an entry for the longest values of all other fields.
const MAX_INLINE_BODY_BYTES: usize = 60_000;
const MAX_KIND_BYTES: usize = 128;

/// What an event will say, before it has a place in a chain.
#[derive(Clone, Debug)]
pub struct Draft {
    kind: String,
    body: String,
    stage: Option<StageName>,
    asserted: bool,
    critical: bool,
    detached: bool,
}

/// Something that cannot become an event.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DraftError {
    /// The kind is neither built in nor a well-formed `x.` kind.
    #[error("{0:?} is not a built-in kind, nor `x.` followed by letters, digits, `.`, `_` or `-`")]
    UnknownKind(String),
    /// Only stagelog itself may write this kind.
    #[error("{0} cannot be asserted")]
    Reserved(String),
    /// The body has no canonical form.
    #[error(transparent)]
    NotCanonical(#[from] CanonicalError),
    /// The body nests too deeply.
    #[error("the body nests more than {} levels deep", canonical::MAX_DEPTH - 1)]
    TooDeep,
    /// The body does not fit the schema of its built-in kind.
    #[error(transparent)]
    Body(#[from] BodyError),
    /// The body should have been detached.
    #[error("the event is too long for an entry")]
    TooLong,
}

impl Draft {
    /// Drafts an event about something that stagelog itself saw.
    pub fn witnessed(body: &Body) -> Self {
        Self { critical: body.is_critical(), ..Self::new(body.kind(), canonical::to_string(body)) }
    }

    /// Drafts an event that a user states. The body of a built-in kind must fit its schema exactly.
    pub fn asserted(kind: &str, body: &str) -> Result<Self, DraftError> {
        let body = canonical::respell(body)?;
        // The body will lie one level down in its event, so it is tried inside a list.
        if !canonical::is_canonical(&format!("[{body}]")) {
            return Err(DraftError::TooDeep);
        }
        if [LedgerCreated::KIND, KeyAdded::KIND, KeyRotated::KIND, KeyRevoked::KIND].contains(&kind) {
            return Err(DraftError::Reserved(kind.to_owned()));
        }
        if !is_user_kind(kind) && Body::parse_exactly(kind, &body)?.is_none() {
            return Err(DraftError::UnknownKind(kind.to_owned()));
        }
        Ok(Self { asserted: true, ..Self::new(kind, body) })
    }

    fn new(kind: &str, body: String) -> Self {
        Self { kind: kind.to_owned(), body, stage: None, asserted: false, critical: false, detached: false }
    }

    /// Says which stage the event is about.
    pub fn about(self, stage: StageName) -> Self {
        Self { stage: Some(stage), ..self }
    }

    /// If the body is too long for an entry, swaps it for a reference and returns its bytes. They
    /// must be stored as an object before the event is appended.
    pub fn detach(&mut self) -> Option<Vec<u8>> {
        if self.body.len() <= MAX_INLINE_BODY_BYTES {
            return None;
        }
        let reference = canonical::to_string(&ObjectRef::of(ObjectType::File, self.body.as_bytes()));
        let body = std::mem::replace(&mut self.body, reference);
        self.detached = true;
        Some(body.into_bytes())
    }
}

fn is_user_kind(kind: &str) -> bool {
    let Some(name) = kind.strip_prefix("x.") else { return false };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    kind.len() <= MAX_KIND_BYTES && !name.is_empty() && name.bytes().all(is_allowed)
}

/// The events of one process and one key. Each names its predecessor, so the signer fixes their
/// order even if they reach the log much later.
#[derive(Debug)]
pub struct Chain {
    ledger: LedgerId,
    run: RunId,
    id: ChainId,
    keyid: KeyId,
    seq: u64,
    prev: Option<Digest>,
}

impl Chain {
    /// Starts a chain. `id` must be random.
    pub fn new(ledger: LedgerId, run: RunId, id: ChainId, keyid: KeyId) -> Self {
        Self { ledger, run, id, keyid, seq: 0, prev: None }
    }

    /// Makes `draft` the next event. `seen` gives the last checkpoint that this host has seen, and
    /// is asked only for the chain's first event.
    pub fn link(
        &mut self,
        draft: Draft,
        time: Time,
        seen: impl FnOnce() -> TreeHead,
    ) -> Result<Unsigned, DraftError> {
        let event = Event {
            asserted: draft.asserted,
            body: RawValue::from_string(draft.body).expect("a draft's body is JSON"),
            chain: self.id,
            critical: draft.critical,
            detached: draft.detached,
            keyid: self.keyid,
            kind: draft.kind,
            ledger: self.ledger,
            prev: self.prev,
            run: self.run,
            seen: (self.seq == 0).then(seen),
            seq: self.seq,
            stage: draft.stage,
            time,
            version: FORMAT_VERSION,
        };
        let text = serde_json::to_string(&event).expect("an event is plain JSON");
        debug_assert!(canonical::is_canonical(&text), "{text}");
        if text.len() > MAX_EVENT_BYTES {
            return Err(DraftError::TooLong);
        }
        self.seq += 1;
        self.prev = Some(Digest::of(&text));
        Ok(Unsigned { text, event })
    }
}

/// An event that has its place in a chain, and no signature yet. The next event's `prev` does not cover this one's
/// signature, so many events can be signed in parallel.
#[derive(Debug)]
pub struct Unsigned {
    text: String,
    event: Event,
}

impl Unsigned {
    /// Signs the event with its chain's key.
    pub fn sign(self, key: &PrivateKey) -> Entry {
        let signature = key.sign(&dsse::pae(dsse::EVENT_PAYLOAD_TYPE, self.text.as_bytes()));
        Entry::assemble(&self.text, self.event, signature)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::merkle::Tree;

    #[test]
    fn the_longest_inline_body_fits_the_longest_envelope() {
        let key = PrivateKey::from_seed([1; 32]);
        let mut chain = Chain::new([1; 16].into(), [2; 16].into(), [3; 16].into(), key.public().id());
        let mut link =
            |draft| chain.link(draft, "2026-01-02T03:04:05Z".parse().unwrap(), || Tree::default().head());
        let draft = |length: usize| {
            let kind = format!("x.{}", "k".repeat(MAX_KIND_BYTES - 2));
            let draft = Draft::asserted(&kind, &format!("{:?}", "a".repeat(length - 2))).unwrap();
            draft.about("\"".repeat(200).parse().unwrap())
        };

        let mut longest = draft(MAX_INLINE_BODY_BYTES);
        assert_eq!(longest.detach(), None);
        Entry::parse(link(longest).unwrap().sign(&key).line().as_bytes()).unwrap();

        let mut oversized = draft(70_000);
        assert!(matches!(link(oversized.clone()), Err(DraftError::TooLong)));
        let body = oversized.detach().unwrap();
        let entry = link(oversized).unwrap().sign(&key);
        assert_eq!(entry.event().detached_body().unwrap().unwrap().digest, Digest::of(body));
    }

    #[test]
    fn assertions_are_checked() {
        let refusal = |kind, body| Draft::asserted(kind, body).unwrap_err().to_string();
        assert!(refusal("deploy.done", "{}").contains("not a built-in kind"));
        assert!(refusal("x.", "{}").contains("not a built-in kind"));
        assert!(refusal("x.a b", "{}").contains("not a built-in kind"));
        assert!(refusal("ledger.created", "{}").contains("cannot be asserted"));
        assert!(refusal("image.resolved", "{}").contains("missing field `reference`"));
        let deep = "[".repeat(canonical::MAX_DEPTH) + &"]".repeat(canonical::MAX_DEPTH);
        assert!(refusal("x.deep", &deep).contains("nests"));
    }
}
