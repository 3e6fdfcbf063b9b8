//! Contracts as users write them, in a file or in a flag.

use ledger_schema::body::{Contract, Tolerance};

const CHOICES: &str = "use `bytes`, `content`, limits such as `rtol=1e-5,atol=1e-8,ulp=4`, `observed` or, for an engine, `behaviour`";

/// A name, or limits: as `rtol=1e-5,ulp=4`, or as a TOML table.
pub fn parse_contract(text: &str) -> Result<Contract, String> {
    let limits = text.trim().trim_start_matches('{').trim_end_matches('}');
    if !limits.contains('=') {
        let named = serde_json::from_value(limits.replace("behavior", "behaviour").into());
        return named.map_err(|_| format!("{text:?} is not a contract: {CHOICES}"));
    }
    let limits = limits.split(',').filter(|limit| !limit.trim().is_empty()).map(|limit| {
        let (name, value) = limit
            .split_once('=')
            .ok_or_else(|| format!("{limit:?} is not a limit: write NAME=NUMBER, with a decimal point"))?;
        Ok((name.trim(), value.trim()))
    });
    parse_limits(limits.collect::<Result<Vec<_>, String>>()?)
}

pub fn parse_limits<'a>(limits: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Contract, String> {
    let (mut tolerance, mut given) = (Tolerance::default(), Vec::new());
    for (name, text) in limits {
        let number =
            text.replace('_', "").parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
        match (name, number) {
            _ if given.contains(&name) => return Err(format!("the limit {name} is given twice")),
            ("rtol", Some(limit @ ..1.0)) => tolerance.rtol = limit.abs(),
            ("atol", Some(limit)) => tolerance.atol = limit.abs(),
            ("ulp", Some(limit)) if f64::from(limit as u32) == limit => tolerance.ulp = limit as u32,
            ("rtol", _) => return Err(format!("rtol is {text}, but must be a number from 0 and below 1")),
            ("atol", _) => return Err(format!("atol is {text}, but must be a finite number from 0")),
            ("ulp", _) => {
                return Err(format!("ulp is {text}, but must be a whole number from 0 to {}", u32::MAX));
            }
            _ => return Err(format!("{name:?} is not a limit: use rtol, atol or ulp")),
        }
        given.push(name);
    }
    if given.is_empty() {
        Err("a tolerance needs rtol, atol or ulp".to_owned())
    } else {
        Ok(Contract::Tolerance(tolerance))
    }
}

/// Refuses what is no JSON pointer to a part of a value.
pub fn parse_pointer(pointer: &str) -> Result<String, String> {
    if pointer.starts_with('/') && pointer.split('~').skip(1).all(|rest| rest.starts_with(['0', '1'])) {
        return Ok(pointer.to_owned());
    }
    Err(format!(
        "{pointer:?} is not a JSON pointer: write one as /run/started, with ~1 for a slash in a key and ~0 for a tilde"
    ))
}

/// What a user says of how an output is compared.
#[derive(Clone, Default)]
pub struct Wording {
    pub compare: Option<Contract>,
    pub volatile: Vec<String>,
}

impl Wording {
    /// With what is said of all outputs, where this says nothing else.
    pub fn under(self, general: &Self) -> Self {
        let inherits = self.compare.is_none_or(Contract::looks_inside);
        let inherited = general.volatile.iter().filter(|_| inherits).cloned();
        Self { compare: self.compare.or(general.compare), volatile: inherited.chain(self.volatile).collect() }
    }

    /// Volatile values imply a comparison of content.
    pub fn contract(&self, default: Contract) -> Result<Contract, String> {
        match self.compare {
            _ if self.volatile.is_empty() => Ok(self.compare.unwrap_or(default)),
            None => Ok(Contract::Content),
            Some(contract) if contract.looks_inside() => Ok(contract),
            Some(contract) => Err(format!(
                "the contract {contract} has no volatile values: compare by content, or within a tolerance"
            )),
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
}
