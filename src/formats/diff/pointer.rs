//! Says what the pointer of a volatile value names, and takes that value out of the content.

use ledger_schema::ContentVersion;

use super::{Terms, document::ContentNode, packaging::Packaging, version::V2};

/// From version 2, this step stands for any number of keys or indices, or for none.
const ANY_DEPTH: &str = "**";
/// This atom stands for a volatile item of a list. No file can spell it, as a string has quotes.
pub const VOLATILE_ITEM: &str = "volatile";

/// Says whether one step of a pointer names a key or an index, which is spelled as a step too.
fn step_matches(pattern: &str, step: &str, version: ContentVersion) -> bool {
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

/// Moves the volatile values of `terms` from the content to the packaging.
pub fn set_aside_all(root: &mut ContentNode, terms: Terms<'_>, packaging: &mut Packaging) {
    for pointer in terms.volatile {
        let steps: Vec<_> = pointer.split('/').skip(1).collect();
        set_aside(root, "", &steps, terms.version, packaging);
    }
}

/// Spells a key as a step of a JSON pointer (RFC 6901).
pub fn pointer_step(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

/// Moves the values that `steps` lead to from the content to the packaging. `node` lies at the pointer `above`.
fn set_aside(
    node: &mut ContentNode,
    above: &str,
    steps: &[&str],
    version: ContentVersion,
    packaging: &mut Packaging,
) {
    if steps.is_empty() {
        return;
    }
    match node {
        ContentNode::Map(fields) => {
            fields.retain(|key, child| !is_taken(child, above, key, steps, version, packaging));
        }
        ContentNode::List(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                // A list keeps its length, so that the other items keep their indices.
                if is_taken(item, above, &index.to_string(), steps, version, packaging) {
                    *item = ContentNode::Atom(VOLATILE_ITEM.to_owned());
                }
            }
        }
        _ => {}
    }
}

/// Follows the first of `steps` to `child`, if that step is `key` or `*`. Returns true if the steps end there: the
/// child is then noted as packaging, and the caller must take it out.
fn is_taken(
    child: &mut ContentNode,
    above: &str,
    key: &str,
    steps: &[&str],
    version: ContentVersion,
    packaging: &mut Packaging,
) -> bool {
    let step = pointer_step(key);
    if version >= V2 && steps[0] == ANY_DEPTH && steps.len() > 1 {
        // The next step may name the child itself, or anything below it.
        if is_taken(child, above, key, &steps[1..], version, packaging) {
            return true;
        }
        set_aside(child, &format!("{above}/{step}"), steps, version, packaging);
        return false;
    }
    if !step_matches(steps[0], &step, version) {
        return false;
    }
    let pointer = format!("{above}/{step}");
    if steps.len() > 1 {
        set_aside(child, &pointer, &steps[1..], version, packaging);
        return false;
    }
    // A pointer names a column of a table, and must not take a whole table that has the column's name.
    if holds_table(child) {
        return false;
    }
    packaging.note("volatile value", &pointer, child.brief());
    true
}

fn holds_table(node: &ContentNode) -> bool {
    match node {
        ContentNode::Map(fields) => fields.values().any(|child| matches!(child, ContentNode::Table(_))),
        other => matches!(other, ContentNode::Table(_)),
    }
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
