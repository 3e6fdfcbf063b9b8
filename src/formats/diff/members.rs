//! Finds the terms of each member of a folder or an archive whose contract has patterns.

use globset::{GlobBuilder, GlobSet};
use ledger_schema::body::Contract;

use super::Terms;

/// Compiles the pattern of some members. One with no slash matches at any depth, and one that matches a folder
/// matches all that is in it.
pub fn compile_pattern(pattern: &str) -> Result<GlobSet, globset::Error> {
    let pattern = pattern.trim_end_matches('/');
    let anchored = if pattern.contains('/') {
        pattern.trim_start_matches("./").to_owned()
    } else {
        format!("**/{pattern}")
    };
    let mut globs = GlobSet::builder();
    for glob in [format!("{anchored}/**"), anchored] {
        globs.add(GlobBuilder::new(&glob).literal_separator(true).build()?);
    }
    globs.build()
}

pub struct MemberPatterns<'a> {
    terms: Terms<'a>,
    /// The compiled pattern of each of `terms.members`.
    globs: Vec<GlobSet>,
}

impl<'a> MemberPatterns<'a> {
    pub fn of(terms: Terms<'a>) -> Self {
        // A pipeline file with a malformed pattern is refused. In a record, such a pattern matches nothing.
        let globs = terms.members.iter().map(|member| compile_pattern(&member.pattern).unwrap_or_default());
        Self { terms, globs: globs.collect() }
    }

    /// Returns the terms of the member `name`, or `None` if it is not compared at all.
    pub fn terms_of(&self, name: &str) -> Option<Terms<'a>> {
        // The patterns do not reach into an archive inside the output.
        let outer = Terms { members: &[], ..self.terms };
        let Some(position) = self.globs.iter().position(|globs| globs.is_match(name)) else {
            return Some(outer);
        };
        let member = &self.terms.members[position];
        if member.compare == Contract::Observed {
            return None;
        }
        Some(Terms {
            contract: member.compare,
            volatile: &member.volatile,
            unordered: member.unordered,
            is_unopened: !member.compare.looks_inside(),
            ..outer
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_reaches_any_depth_unless_it_has_a_slash() {
        let matches = |pattern, name| compile_pattern(pattern).unwrap().is_match(name);
        assert!(matches("*.json", "a/b.json") && matches("runs", "runs/a/b") && matches("**", "a/b"));
        assert!(
            !matches("./b.json", "a/b.json")
                && !matches("a/*.json", "a/b/c.json")
                && !matches("runs", "runs2")
        );
    }
}
