//! Turns a line of a log into an event, together with a body that is kept among the objects.

use ledger_schema::{Entry, ObjectRef};
use stagelog_replay::{Logged, rules::Rules};

use super::{Line, damage};
use crate::{
    base::error::{ErrorKind, Result},
    store::objects::Objects,
};

/// No command of ours writes a longer body, so a longer one is not read into memory.
const LONGEST_BODY_BYTES: u64 = 256 << 20;

/// Returns the rules that a log's first line sets up.
pub fn founded_by(first: &Line, objects: &Objects) -> Result<Rules> {
    let founding = read(0, &first.bytes, objects).map_err(|error| error.at(&first.place))?;
    Rules::founded_by(&founding).map_err(|violation| damage::broken_rule(0, violation).at(&first.place))
}

/// Reads the line that stands at `index`. Its signature is not checked.
pub fn read(index: u64, line: &[u8], objects: &Objects) -> Result<Logged> {
    let entry = Entry::parse(line).map_err(|error| damage::unreadable(index, &error))?;
    resolve(index, entry, objects)
}

/// Returns the length that an entry gives for its detached body, or 0 if it has none.
pub fn detached_bytes(entry: &Entry) -> u64 {
    match entry.event().detached_body() {
        Some(Ok(body)) => body.size,
        Some(Err(_)) | None => 0,
    }
}

/// Parses the body of the entry at `index`, and fetches it first if it is detached.
pub(super) fn resolve(index: u64, entry: Entry, objects: &Objects) -> Result<Logged> {
    let mut failure = None;
    let logged = Logged::read(index, entry, |body: &ObjectRef| match fetch_body(body, objects) {
        Ok(bytes) => bytes,
        Err(error) => {
            failure = Some(error);
            None
        }
    });
    // Whatever failed on this host, be it a disk or a network, says nothing against the event.
    if let Some(error) = failure
        && error.kind() == ErrorKind::Unavailable
    {
        return Err(error);
    }
    logged.map_err(|violation| damage::broken_rule(index, violation))
}

/// Returns `None` for a body that is absent or too long.
fn fetch_body(body: &ObjectRef, objects: &Objects) -> Result<Option<Vec<u8>>> {
    if body.size > LONGEST_BODY_BYTES || !objects.is_present(body)? {
        return Ok(None);
    }
    objects.read(body).map(Some)
}
