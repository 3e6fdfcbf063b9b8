//! The envelope that every event has, whatever its kind.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{
    ChainId, Digest, KeyId, LedgerId, ObjectRef, RunId, StageName,
    merkle::TreeHead,
    text::{InvalidText, is_default, string_value},
};

/// The event format that this crate reads and writes.
pub const FORMAT_VERSION: u32 = 1;

/// One thing that happened, and who says so.
// The fields stand in canonical order, so that serde_json writes canonical text.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Event {
    /// Stated by a user, not seen by stagelog. Such an event never affects keys, rules or reuse.
    #[serde(default, skip_serializing_if = "is_default")]
    pub asserted: bool,
    /// What happened, in the form that the kind prescribes.
    #[schemars(with = "serde_json::Value")]
    pub body: Box<RawValue>,
    /// The chain that this event continues.
    pub chain: ChainId,
    /// A verifier that does not know the kind must not pass the ledger.
    #[serde(default, skip_serializing_if = "is_default")]
    pub critical: bool,
    /// The body was too long for an entry, and `body` refers to the object that holds it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub detached: bool,
    /// The key that signed.
    pub keyid: KeyId,
    /// `noun.past_tense`. Users' own kinds start with `x.`.
    pub kind: String,
    /// The ledger that the event belongs to.
    pub ledger: LedgerId,
    /// The SHA-256 of the chain's previous event. Absent from its first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prev: Option<Digest>,
    /// The run that the chain is part of.
    pub run: RunId,
    /// On a chain's first event, the last checkpoint that its host had seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen: Option<TreeHead>,
    /// The position in the chain, from 0.
    pub seq: u64,
    /// The stage that the event is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<StageName>,
    /// The signer's clock. Order comes from the log, never from this.
    pub time: Time,
    /// The format version.
    pub version: u32,
}

impl Event {
    /// The object that holds a detached body, or `None` if `body` is the body itself.
    pub fn detached_body(&self) -> Option<serde_json::Result<ObjectRef>> {
        self.detached.then(|| serde_json::from_str(self.body.get()))
    }
}

/// An instant, written in RFC 3339 as UTC with microseconds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(jiff::Timestamp);

impl TryFrom<std::time::SystemTime> for Time {
    type Error = InvalidText;

    fn try_from(time: std::time::SystemTime) -> Result<Self, InvalidText> {
        let time = time.try_into().map_err(|_| InvalidText::new(&format!("{time:?}"), "a date"))?;
        Ok(Self(time))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.6}", self.0)
    }
}

impl FromStr for Time {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        text.parse().map(Self).map_err(|_| InvalidText::new(text, "an RFC 3339 time"))
    }
}

string_value!(Time, { "format": "date-time" });
