//! What every format is read into.

use std::fmt;

use super::{settings::Better, statistics::Spread};

/// Tells a measurement from the others of its run. Numbers sort as numbers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub Vec<Part>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// With the name that it is shown under.
    Number(&'static str, i64),
    Text(String),
}

impl Key {
    pub fn of(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(texts.into_iter().map(|text| Part::Text(text.into())).collect())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |part: &Part| match part {
            Part::Number(name, number) => format!("{name}={number}"),
            Part::Text(text) => text.clone(),
        };
        f.pad(&if self.0.is_empty() {
            "all".to_owned()
        } else {
            Vec::from_iter(self.0.iter().map(part)).join(" ")
        })
    }
}

pub struct Measurement {
    /// Its file and row.
    pub place: String,
    pub key: Key,
    pub metric: String,
    pub unit: String,
    pub better: Option<Better>,
    pub value: f64,
    pub spread: Option<Spread>,
    /// It is compared unless other metrics are asked for.
    pub is_usual: bool,
}

impl Measurement {
    /// A time is turned into seconds, so that runs in different units compare. Less of it is better, and more of a rate.
    pub fn new(
        place: &str,
        key: &Key,
        metric: &str,
        unit: &str,
        (value, spread): (f64, Option<Spread>),
    ) -> Self {
        let in_a_second = match unit {
            "ns" => Some(1e9),
            "us" | "µs" | "μs" => Some(1e6),
            "ms" => Some(1e3),
            "s" => Some(1.0),
            _ => None,
        };
        let divisor = in_a_second.unwrap_or(1.0);
        Self {
            place: place.to_owned(),
            key: key.clone(),
            metric: metric.to_owned(),
            unit: in_a_second.map_or(unit, |_| "s").to_owned(),
            better: in_a_second.map(|_| Better::Lower).or(unit.ends_with("/s").then_some(Better::Higher)),
            value: value / divisor,
            spread: spread.map(|spread| Spread { standard_error: spread.standard_error / divisor, ..spread }),
            is_usual: true,
        }
    }

    pub fn usual(self, is_usual: bool) -> Self {
        Self { is_usual, ..self }
    }

    pub fn identity(&self) -> (&Key, &str) {
        (&self.key, &self.metric)
    }
}
