//! Decides the verdict of an output whose bytes are not the recorded ones.

use ledger_schema::{
    Artifact,
    body::{Contract, Verdict},
};

/// How the content digests of a recorded and a replayed output relate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContentDigests {
    Equal,
    Unequal,
    /// At least one of the outputs has no content digest, or the two have other versions.
    Missing,
}

impl ContentDigests {
    pub fn of(recorded: &Artifact, replayed: &Artifact) -> Self {
        if recorded.content_version != replayed.content_version {
            return Self::Missing;
        }
        match (recorded.content, replayed.content) {
            (Some(recorded), Some(replayed)) if recorded == replayed => Self::Equal,
            (Some(_), Some(_)) => Self::Unequal,
            _ => Self::Missing,
        }
    }

    /// Returns what the digests alone show, for when the recorded bytes cannot be compared.
    ///
    /// Digests can say that two outputs are equal, but not how near they are. `None` means that the contract
    /// cannot be checked without the bytes.
    pub fn verdict(self, contract: Contract) -> Option<Verdict> {
        match (self, contract) {
            (Self::Equal, _) => Some(Verdict::SameContent),
            (_, Contract::Tolerance(_)) | (Self::Missing, Contract::Content) => None,
            _ => Some(Verdict::Diverged),
        }
    }

    /// Says whether the bytes were found to have the same content although the digests differ. The recorded
    /// content digest is then false.
    pub fn are_belied_by(self, verdict: Verdict) -> bool {
        self == Self::Unequal && verdict <= Verdict::SameContent
    }
}

/// Says whether two outputs are to be opened and compared, given the verdict that their digests gave.
///
/// No contract forgives a file in place of a folder, or a changed executable bit.
pub fn needs_comparison(by_digest: Verdict, recorded: &Artifact, replayed: &Artifact) -> bool {
    by_digest == Verdict::Diverged
        && recorded.r#type == replayed.r#type
        && recorded.executable == replayed.executable
}

/// Returns the verdict of an output whose bytes differ, given the strongest verdict that a comparison `found`.
///
/// Only a contract on content can be met here. A `behaviour` contract is judged later, by the kind of the stage.
pub fn under_contract(contract: Contract, found: Verdict) -> Verdict {
    if contract.looks_inside() && contract.accepts(found) { found } else { Verdict::Diverged }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{
        Digest, ObjectType,
        body::Verdict::{Diverged, Identical, Observed, SameContent, WithinTolerance},
    };

    use super::{ContentDigests::*, *};
    use crate::rerun::fixtures::file;

    fn tolerance() -> Contract {
        crate::pipeline::contract::parse_contract("rtol=1e-5").unwrap()
    }

    fn with_content(content: Option<&str>) -> Artifact {
        let mut artifact = file("out", "bytes");
        artifact.content = content.map(Digest::of);
        artifact
    }

    #[test]
    fn content_digests_are_equal_only_if_both_are_there() {
        let relate =
            |recorded, replayed| ContentDigests::of(&with_content(recorded), &with_content(replayed));
        assert_eq!(relate(Some("a"), Some("a")), Equal);
        assert_eq!(relate(Some("a"), Some("b")), Unequal);
        assert_eq!(relate(Some("a"), None), Missing);
        assert_eq!(relate(None, Some("a")), Missing);
        assert_eq!(relate(None, None), Missing);

        let mut later = with_content(Some("a"));
        later.content_version = ledger_schema::ContentVersion(2);
        assert_eq!(ContentDigests::of(&with_content(Some("a")), &later), Missing);
    }

    #[test]
    fn digests_alone_show_equality_and_never_nearness() {
        for contract in [Contract::Bytes, Contract::Content, tolerance()] {
            assert_eq!(Equal.verdict(contract), Some(SameContent));
        }
        assert_eq!(Unequal.verdict(tolerance()), None);
        assert_eq!(Missing.verdict(tolerance()), None);
        assert_eq!(Missing.verdict(Contract::Content), None);
        assert_eq!(Unequal.verdict(Contract::Content), Some(Diverged));
        assert_eq!(Unequal.verdict(Contract::Bytes), Some(Diverged));
        assert_eq!(Missing.verdict(Contract::Bytes), Some(Diverged));
    }

    #[test]
    fn a_content_digest_is_false_if_it_differs_where_the_content_does_not() {
        assert!(Unequal.are_belied_by(Identical));
        assert!(Unequal.are_belied_by(SameContent));
        assert!(!Unequal.are_belied_by(WithinTolerance));
        assert!(!Equal.are_belied_by(SameContent));
        assert!(!Missing.are_belied_by(SameContent));
    }

    #[test]
    fn another_type_or_mode_is_not_compared() {
        let recorded = file("out", "1");
        let replayed = file("out", "2");
        assert!(needs_comparison(Diverged, &recorded, &replayed));
        assert!(!needs_comparison(Identical, &recorded, &recorded));
        assert!(!needs_comparison(Observed, &recorded, &replayed));

        let mut executable = replayed.clone();
        executable.executable = true;
        assert!(!needs_comparison(Diverged, &recorded, &executable));
        let mut folder = replayed;
        folder.r#type = ObjectType::Tree;
        assert!(!needs_comparison(Diverged, &recorded, &folder));
    }

    #[test]
    fn a_comparison_cannot_meet_a_contract_that_does_not_look_inside() {
        for contract in [Contract::Bytes, Contract::Behaviour] {
            for found in [Identical, SameContent, WithinTolerance, Diverged] {
                assert_eq!(under_contract(contract, found), Diverged);
            }
        }
    }

    #[test]
    fn a_contract_on_content_accepts_nothing_weaker_than_it_names() {
        assert_eq!(under_contract(Contract::Content, SameContent), SameContent);
        assert_eq!(under_contract(Contract::Content, WithinTolerance), Diverged);
        assert_eq!(under_contract(tolerance(), SameContent), SameContent);
        assert_eq!(under_contract(tolerance(), WithinTolerance), WithinTolerance);
        assert_eq!(under_contract(tolerance(), Diverged), Diverged);
    }
}
