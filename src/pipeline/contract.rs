//! Contracts as users write them, in a file or in a flag.

use ledger_schema::body::{Contract, MemberTerms, Output, Tolerance};

use crate::{
    base::error::{ErrorKind, Fact},
    formats::diff,
};

/// A contract, a limit or a pointer is not well written. clap shows no hint, so each message includes its cure.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ContractError {
    #[error(
        "{text:?} is not a contract: use `bytes`, `content`, limits such as `rtol=1e-5,atol=1e-8,ulp=4`, \
             `observed` or, for an engine, `behaviour`"
    )]
    UnknownContract { text: String },
    #[error("{text:?} is not a limit: write NAME=NUMBER, with a decimal point")]
    UnnamedLimit { text: String },
    #[error("the limit {name} is given twice")]
    RepeatedLimit { name: String },
    #[error("{name:?} is not a limit: use rtol, atol or ulp")]
    UnknownLimit { name: String },
    #[error("a tolerance needs rtol, atol or ulp")]
    NoLimits,
    #[error("rtol is {text}, but must be a number from 0 and below 1")]
    BadRtol { text: String },
    #[error("atol is {text}, but must be a finite number from 0")]
    BadAtol { text: String },
    #[error("ulp is {text}, but must be a whole number from 0 to {}", u32::MAX)]
    BadUlp { text: String },
    #[error(
        "{text:?} is not a JSON pointer: write one as /run/started, with ~1 for a slash in a key and ~0 for a tilde"
    )]
    BadPointer { text: String },
    #[error("the contract {contract} has no volatile values: compare by content, or within a tolerance")]
    VolatileWithoutContent { contract: Contract },
    #[error(
        "the contract {contract} cannot leave the order of rows open: compare by content, or within a tolerance"
    )]
    UnorderedWithoutContent { contract: Contract },
    #[error("{text:?} is not a pattern: {source}")]
    BadPattern { text: String, source: globset::Error },
    #[error("a member cannot have the contract behaviour, which is for engines")]
    MemberByBehaviour,
}

impl Fact for ContractError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Parses a contract's name, or its limits. Those are written as `rtol=1e-5,ulp=4`, or as a TOML table.
pub fn parse_contract(text: &str) -> Result<Contract, ContractError> {
    let bare = text.trim().trim_start_matches('{').trim_end_matches('}');
    if !bare.contains('=') {
        // The names are those that the ledger records.
        let name = bare.replace("behavior", "behaviour");
        return serde_json::from_value(name.into())
            .map_err(|_| ContractError::UnknownContract { text: text.into() });
    }
    let mut limits = Vec::new();
    for limit in bare.split(',').filter(|limit| !limit.trim().is_empty()) {
        // A decimal comma, as in `rtol=0,5`, leaves a piece with no name.
        let Some((name, value)) = limit.split_once('=') else {
            return Err(ContractError::UnnamedLimit { text: limit.into() });
        };
        limits.push((name.trim(), value.trim()));
    }
    parse_limits(limits)
}

/// Parses the limits of a tolerance, each given as its name and the text of its number.
pub(super) fn parse_limits<'a>(
    limits: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<Contract, ContractError> {
    let mut tolerance = Tolerance::default();
    let mut given = Vec::new();
    for (name, text) in limits {
        if given.contains(&name) {
            return Err(ContractError::RepeatedLimit { name: name.into() });
        }
        given.push(name);
        match name {
            "rtol" => tolerance.rtol = parse_rtol(text)?,
            "atol" => tolerance.atol = parse_atol(text)?,
            "ulp" => tolerance.ulp = parse_ulp(text)?,
            _ => return Err(ContractError::UnknownLimit { name: name.into() }),
        }
    }
    if given.is_empty() {
        return Err(ContractError::NoLimits);
    }
    Ok(Contract::Tolerance(tolerance))
}

fn parse_rtol(text: &str) -> Result<f64, ContractError> {
    match finite_from_zero(text) {
        Some(limit) if limit < 1.0 => Ok(limit),
        _ => Err(ContractError::BadRtol { text: text.into() }),
    }
}

fn parse_atol(text: &str) -> Result<f64, ContractError> {
    finite_from_zero(text).ok_or_else(|| ContractError::BadAtol { text: text.into() })
}

fn parse_ulp(text: &str) -> Result<u32, ContractError> {
    match finite_from_zero(text) {
        // Only a whole number that fits comes back unchanged from the cast.
        Some(limit) if f64::from(limit as u32) == limit => Ok(limit as u32),
        _ => Err(ContractError::BadUlp { text: text.into() }),
    }
}

/// Parses a number that may have TOML's underscores, unless it is negative, infinite or NaN.
fn finite_from_zero(text: &str) -> Option<f64> {
    let number: f64 = text.replace('_', "").parse().ok()?;
    // `abs` turns -0 into 0, so that both are recorded alike.
    if number.is_finite() && number >= 0.0 { Some(number.abs()) } else { None }
}

/// Checks that a text is a JSON pointer (RFC 6901) to a part of a value, and not to the whole.
pub fn parse_pointer(pointer: &str) -> Result<String, ContractError> {
    let has_valid_escapes = pointer.split('~').skip(1).all(|rest| rest.starts_with(['0', '1']));
    if pointer.starts_with('/') && has_valid_escapes {
        return Ok(pointer.to_owned());
    }
    Err(ContractError::BadPointer { text: pointer.into() })
}

pub(super) fn parse_pattern(pattern: &str) -> Result<String, ContractError> {
    match diff::compile_pattern(pattern) {
        Ok(_) => Ok(pattern.to_owned()),
        Err(source) => Err(ContractError::BadPattern { text: pattern.into(), source }),
    }
}

/// What a user says of how an output is compared.
#[derive(Clone, Default)]
pub struct Wording {
    pub compare: Option<Contract>,
    /// JSON pointers to values that are no part of the content.
    pub volatile: Vec<String>,
    /// The order of a table's rows is no part of the content.
    pub unordered: bool,
    /// The pattern and the wording of some members of a folder.
    pub members: Vec<(String, Wording)>,
}

impl Wording {
    /// Adds what is said of all outputs to what is said of this one, where the two do not conflict.
    pub(super) fn under(self, general: &Self) -> Self {
        // An output whose own contract does not look at content has no use for volatile values.
        let inherits_volatile = self.compare.is_none_or(Contract::looks_inside);
        let mut volatile = if inherits_volatile { general.volatile.clone() } else { Vec::new() };
        volatile.extend(self.volatile);
        let unordered = self.unordered || (inherits_volatile && general.unordered);
        Self { compare: self.compare.or(general.compare), volatile, unordered, members: self.members }
    }

    /// Gives `output` the terms that this wording means.
    pub(super) fn apply(&self, default: Contract, output: &mut Output) -> Result<(), ContractError> {
        if self.members.is_empty() {
            output.compare = self.contract(default)?;
            output.volatile.clone_from(&self.volatile);
            output.unordered = self.unordered;
            return Ok(());
        }
        // A member that sets values aside must be opened, even if the rest of its folder is not.
        let mut inherited = self.clone();
        inherited.compare = self.compare.filter(|contract| contract.looks_inside());
        for (pattern, wording) in &self.members {
            output.members.push(wording.clone().under(&inherited).member_terms(pattern, default)?);
        }
        output.members.push(self.member_terms("**", default)?);
        // Each member is held to its own limits. This says only whether `within-tolerance` is a pass.
        let has_tolerance =
            output.members.iter().any(|member| matches!(member.compare, Contract::Tolerance(_)));
        output.compare =
            if has_tolerance { Contract::Tolerance(Tolerance::default()) } else { Contract::Content };
        Ok(())
    }

    fn member_terms(&self, pattern: &str, default: Contract) -> Result<MemberTerms, ContractError> {
        let contract = self.contract(default)?;
        if contract == Contract::Behaviour {
            return Err(ContractError::MemberByBehaviour);
        }
        let terms = MemberTerms::builder().pattern(pattern).compare(contract);
        Ok(terms.volatile(self.volatile.clone()).unordered(self.unordered).build())
    }

    /// Returns the contract that this wording means. Volatile values and `unordered` imply a comparison of content.
    pub fn contract(&self, default: Contract) -> Result<Contract, ContractError> {
        if self.volatile.is_empty() && !self.unordered {
            return Ok(self.compare.unwrap_or(default));
        }
        match self.compare {
            None => Ok(Contract::Content),
            Some(contract) if contract.looks_inside() => Ok(contract),
            Some(contract) if self.volatile.is_empty() => {
                Err(ContractError::UnorderedWithoutContent { contract })
            }
            Some(contract) => Err(ContractError::VolatileWithoutContent { contract }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_read_back_as_they_are_printed() {
        let contract = parse_contract("rtol=1e-5, atol=0.001,ulp=4").unwrap();
        assert_eq!(contract.to_string(), "{ rtol = 1e-5, atol = 1e-3, ulp = 4 }");
        assert_eq!(parse_contract(&contract.to_string()), Ok(contract));
    }

    #[test]
    fn a_limit_that_would_pass_anything_or_nothing_is_refused() {
        for text in [
            "rtol=nan",
            "atol=inf",
            "atol=-1",
            "rtol=1",
            "ulp=0.5",
            "rtol=0,5",
            "rtl=1e-5",
            "ulp=1,ulp=2",
            "{}",
            "tolerance",
            "",
        ] {
            assert!(parse_contract(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_pointer_must_lead_to_a_part_and_be_escaped() {
        assert!(parse_pointer("/a~1b/~0").is_ok());
        for text in ["", "a/b", "/a~", "/a~2"] {
            assert!(parse_pointer(text).is_err(), "{text}");
        }
    }

    #[test]
    fn volatile_values_go_only_with_a_comparison_of_content() {
        let general = Wording { volatile: vec!["/time".to_owned()], ..Wording::default() };
        let bytes = Wording { compare: Some(Contract::Bytes), ..Wording::default() };
        assert_eq!(Wording::default().under(&general).contract(Contract::Bytes), Ok(Contract::Content));
        assert_eq!(bytes.clone().under(&general).contract(Contract::Content), Ok(Contract::Bytes));
        assert!(general.under(&bytes).contract(Contract::Content).is_err());
    }
}
