//! What the settings of stages and commands have in common.

use serde::{Deserialize, Deserializer};

use crate::base::error::Error;

/// A setting that makes no sense.
#[derive(Debug)]
pub struct Invalid {
    pub key: &'static str,
    pub message: String,
}

impl Invalid {
    pub fn unless(holds: bool, key: &'static str, message: impl ToString) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self { key, message: message.to_string() }) }
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::bad_input(invalid.message)
    }
}

/// A list of texts, or one that stands for a list of itself.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
pub enum Texts {
    One(String),
    More(Vec<String>),
}

/// Reads [`Texts`].
pub fn one_or_more<'de, D: Deserializer<'de>>(setting: D) -> Result<Vec<String>, D::Error> {
    Ok(match Texts::deserialize(setting)? {
        Texts::One(text) => vec![text],
        Texts::More(texts) => texts,
    })
}
