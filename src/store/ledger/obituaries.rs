//! Tells when `gc` dropped an object, so that the error for a missing one can say so.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use ledger_schema::{Body, Digest, Entry, body::ObjectsCollected};

use super::journal::Journal;
use crate::store::objects::Obituaries;

/// Returns a look-up that searches the journal when the first object is missed. It takes no lock and checks no
/// signature, because it only words a message.
pub(super) fn in_journal(journal: Journal) -> Obituaries {
    let obituaries = LazyLock::new(move || search(&journal));
    Arc::new(move |digest| obituaries.get(digest).map(ToString::to_string))
}

/// Returns the latest obituary of each object, as far as the journal can be read.
fn search(journal: &Journal) -> HashMap<Digest, Arc<str>> {
    let mut obituaries = HashMap::new();
    // The wording of a message is not worth a download of what a mirror has dropped.
    let Ok((first, lines)) = journal.kept_lines() else { return obituaries };
    // To look for the kind's name is far quicker than to parse every line.
    let kind = memchr::memmem::Finder::new(ObjectsCollected::KIND);
    for (index, line) in (first..).zip(lines.map_while(Result::ok)) {
        if kind.find(&line.bytes).is_none() {
            continue;
        }
        let Ok(entry) = Entry::parse(&line.bytes) else { continue };
        let event = entry.event();
        // What a user merely asserts has dropped nothing.
        if event.asserted {
            continue;
        }
        if let Ok(Some(Body::ObjectsCollected(collected))) = Body::parse(&event.kind, event.body.get()) {
            let obituary: Arc<str> =
                format!("was dropped by `gc` on {:.10} (event {index})", event.time.to_string()).into();
            for digest in collected.objects {
                obituaries.insert(digest, Arc::clone(&obituary));
            }
        }
    }
    obituaries
}
