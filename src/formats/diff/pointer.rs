//! Says what the pointer of a volatile value names.

use ledger_schema::ContentVersion;

use super::{Terms, readers::json::pointer_step, version::V2};

/// From version 2, this step stands for any number of keys or indices, or for none.
pub const ANY_DEPTH: &str = "**";

/// Says whether one step of a pointer names a key or an index, which is spelled as a step too.
pub fn step_matches(pattern: &str, step: &str, version: ContentVersion) -> bool {
    if pattern == "*" || pattern == step {
        return true;
    }
    // From version 2, one star inside a key stands for any text.
    match pattern.split_once('*') {
        Some((start, end)) if version >= V2 => {
            step.strip_prefix(start).is_some_and(|rest| rest.ends_with(end))
        }
        _ => false,
    }
}

/// Says whether a column of a table is volatile. A pointer may take the table for lines of objects, or for a list of
/// objects, so both `/seconds` and `/*/seconds` name the column `seconds`.
pub fn names_column(terms: Terms<'_>, name: &str) -> bool {
    if terms.version < V2 {
        return false;
    }
    terms.volatile.iter().any(|pointer| match pointer.split('/').collect::<Vec<_>>()[..] {
        ["", column] | ["", "*" | ANY_DEPTH, column] => {
            step_matches(column, &pointer_step(name), terms.version)
        }
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::diff::version::V1;

    #[test]
    fn a_star_inside_a_key_stands_for_any_text_from_version_2() {
        assert!(step_matches("*_runtime", "eval_runtime", V2));
        assert!(!step_matches("*_runtime", "eval_runtime", V1));
        assert!(!step_matches("*_runtime", "eval_runtime_loss", V2));
        assert!(!step_matches("ab*ba", "aba", V2));
    }
}
