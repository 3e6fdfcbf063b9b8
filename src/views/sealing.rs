//! Puts into words whether a replay stood on the record alone.

use ledger_schema::body::StageReplayed;

use crate::stage::outside;

/// Returns the words that stand beside a verdict. A stage that was not rerun has none.
pub fn word(replayed: &StageReplayed) -> Option<&'static str> {
    match replayed.sealed {
        Some(true) => Some("sealed"),
        Some(false) => Some("not sealed"),
        None if replayed.environment.is_some() => Some("not known to be sealed"),
        None => None,
    }
}

/// Returns a line for what was borrowed, and the lines that would declare it.
pub fn details(replayed: &StageReplayed) -> Vec<String> {
    if replayed.borrowed.is_empty() {
        return Vec::new();
    }
    let mut lines = vec![format!("it borrowed {}", outside::describe(&replayed.borrowed))];
    lines.extend(outside::declarations(&replayed.borrowed));
    lines.push("a replay with --sealed shows what it gives without that".to_owned());
    lines
}
