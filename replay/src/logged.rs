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
        let detached = match entry.event().detached_body() {
            None => None,
            Some(Ok(reference)) => Some(check_detached(&reference, fetch(&reference))?),
            Some(Err(_)) => return Err(Violation::BadReference),
        };
        let mut logged = Self { index, entry, detached, body: None };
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
        if self.event().asserted { None } else { self.body() }
    }
}

/// Returns the text of a detached body. The signature covers only `reference`, so the bytes must be held against it.
fn check_detached(reference: &ObjectRef, fetched: Option<Vec<u8>>) -> Result<String, Violation> {
    let Some(bytes) = fetched else { return Err(Violation::LostBody(reference.digest)) };
    if ObjectRef::of(ObjectType::File, &bytes) != *reference {
        return Err(Violation::LostBody(reference.digest));
    }
    match String::from_utf8(bytes) {
        Ok(text) if canonical::is_canonical(&text) => Ok(text),
        _ => Err(Violation::BadReference),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Log, note};

    /// Reads an event whose body is detached as `signed`, from a store that gives `stored` for it.
    fn read_detached(signed: &str, stored: Option<&str>) -> Result<Logged, Violation> {
        let mut log = Log::new();
        log.push(note()).rewrite_last(|event| {
            event["detached"] = true.into();
            event["body"] = serde_json::json!(ObjectRef::of(ObjectType::File, signed.as_bytes()));
        });
        Logged::read(1, log.entries[1].clone(), |_| stored.map(Vec::from))
    }

    #[test]
    fn a_detached_body_must_be_the_canonical_bytes_that_were_signed() {
        let body = r#"{"a":1}"#;
        assert_eq!(read_detached(body, Some(body)).unwrap().body_json(), body);
        assert!(matches!(read_detached(body, Some(r#"{"a":2}"#)), Err(Violation::LostBody(_))));
        assert!(matches!(read_detached(body, None), Err(Violation::LostBody(_))));

        let spaced = r#"{"a": 1}"#;
        assert!(matches!(read_detached(spaced, Some(spaced)), Err(Violation::BadReference)));
    }
}
