//! An entry as folds see it: with its place in the log, and its body read.

use ledger_schema::{Body, Entry, Event, ObjectRef, ObjectType, canonical};

use crate::rules::Violation;

/// An entry at its index.
#[derive(Clone, Debug)]
pub struct Logged {
    index: u64,
    entry: Entry,
    detached: Option<String>,
    body: Option<Body>,
}

impl Logged {
    /// Reads the body of `entry`. A detached one comes from `fetch`, and is checked here.
    pub fn read(
        index: u64,
        entry: Entry,
        fetch: impl FnOnce(&ObjectRef) -> Option<Vec<u8>>,
    ) -> Result<Self, Violation> {
        let detached = entry.event().detached_body().map(|reference| {
            let reference = reference.map_err(|_| Violation::BadReference)?;
            let bytes = fetch(&reference).filter(|bytes| ObjectRef::of(ObjectType::File, bytes) == reference);
            let text = String::from_utf8(bytes.ok_or(Violation::LostBody(reference.digest))?).ok();
            text.filter(|text| canonical::is_canonical(text)).ok_or(Violation::BadReference)
        });
        let mut logged = Self { index, detached: detached.transpose()?, entry, body: None };
        logged.body = Body::parse(&logged.event().kind, logged.body_json())?;
        Ok(logged)
    }

    /// The position in the log, from 0.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The signed line.
    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// The event's envelope.
    pub fn event(&self) -> &Event {
        self.entry.event()
    }

    /// The body's text, even if it was detached.
    pub fn body_json(&self) -> &str {
        self.detached.as_deref().unwrap_or_else(|| self.event().body.get())
    }

    /// The body, if its kind is built in.
    pub fn body(&self) -> Option<&Body> {
        self.body.as_ref()
    }

    /// The body, unless a user merely asserted it. Rules and projections look at nothing else.
    pub fn witnessed(&self) -> Option<&Body> {
        self.body().filter(|_| !self.event().asserted)
    }
}
