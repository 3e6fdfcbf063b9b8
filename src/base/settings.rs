//! What the settings of stages and commands have in common.

use serde::{Deserialize, Deserializer};

use crate::base::error::{ErrorKind, Fact};

/// The parser of TOML takes about 100 bytes of memory for each comma, dot, bracket, sign and line.
const MOST_TOML_MARKS: usize = 1_000_000;

/// Says whether a TOML text has so many values or lines that to parse it could use up the memory.
pub fn has_too_many_toml_marks(text: &str) -> bool {
    text.len() > MOST_TOML_MARKS
        && text.bytes().filter(|byte| b",.=[]{}'\"\n".contains(byte)).count() > MOST_TOML_MARKS
}

/// A setting that makes no sense.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Invalid {
    /// The setting's key, by which the reader of the pipeline file finds the line to point at.
    pub key: &'static str,
    pub message: String,
}

impl Invalid {
    pub fn new(key: &'static str, message: impl ToString) -> Self {
        Self { key, message: message.to_string() }
    }

    /// Refuses the setting `key` with `message`, unless its rule holds.
    pub fn unless(holds: bool, key: &'static str, message: impl ToString) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(key, message)) }
    }
}

impl Fact for Invalid {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A list of texts, or one that stands for a list of itself.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
pub enum Texts {
    One(String),
    More(Vec<String>),
}

/// Reads a setting that is written as [`Texts`] into a list. Name it in `#[serde(deserialize_with)]`.
pub fn one_or_more<'de, D: Deserializer<'de>>(setting: D) -> Result<Vec<String>, D::Error> {
    match Texts::deserialize(setting)? {
        Texts::One(text) => Ok(vec![text]),
        Texts::More(texts) => Ok(texts),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_text_stands_for_a_list_but_a_number_does_not() {
        assert_eq!(one_or_more(json!("a")).unwrap(), ["a"]);
        assert_eq!(one_or_more(json!(["a", "b"])).unwrap(), ["a", "b"]);
        assert_eq!(one_or_more(json!(1)).unwrap_err().to_string(), "expected a text, or a list of texts");
    }
}
