//! The settings and the signatures of a hand-off: named values, which the stage and its plan may both give.

use std::collections::BTreeMap;

use ledger_schema::canonical;
use serde::Serialize;
use serde_json::Value;

use super::{FreezeError, manifest};
use crate::base::error::Result;

/// The settings whose values must be whole numbers, or null.
const COUNTS: [&str; 2] = ["epochs", "steps"];

/// Says whether JSON can hold a value of TOML.
pub fn is_json(value: &toml::Value) -> bool {
    match value {
        toml::Value::String(_) | toml::Value::Integer(_) | toml::Value::Boolean(_) => true,
        toml::Value::Float(number) => number.is_finite(),
        toml::Value::Datetime(_) => false,
        toml::Value::Array(items) => items.iter().all(is_json),
        toml::Value::Table(fields) => fields.values().all(is_json),
    }
}

/// Refuses settings that cannot stand at the top of a manifest, beside its own keys.
pub fn check_settings(settings: &serde_json::Map<String, Value>) -> Result<()> {
    for key in manifest::OWN_KEYS {
        if settings.contains_key(key) {
            return Err(FreezeError::ReservedSetting { key }.into());
        }
    }
    for key in COUNTS {
        if let Some(value) = settings.get(key)
            && !value.is_null()
            && !is_count(value)
        {
            return Err(FreezeError::NotACount { key, value: value.clone() }.into());
        }
    }
    Ok(())
}

fn is_count(value: &Value) -> bool {
    value.as_f64().is_some_and(|number| number >= 0.0 && number.fract() == 0.0)
}

/// Returns what the stage and its plan give together. Where both give a name, they must give it the same value.
pub fn merge<V: Serialize>(
    own: impl IntoIterator<Item = (String, V)>,
    planned: impl IntoIterator<Item = (String, V)>,
) -> Result<BTreeMap<String, V>> {
    let mut merged: BTreeMap<String, V> = own.into_iter().collect();
    for (name, planned_value) in planned {
        if let Some(own_value) = merged.get(&name) {
            // The canonical texts are compared, so that 1 and 1.0 are the same.
            let own = canonical::to_string(own_value);
            let planned = canonical::to_string(&planned_value);
            if own != planned {
                return Err(FreezeError::Contradiction { name, planned, own }.into());
            }
        }
        merged.insert(name, planned_value);
    }
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(json: &str) -> serde_json::Map<String, Value> {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn the_stage_and_its_plan_may_agree_but_not_differ() {
        let merged = merge(settings(r#"{"a":1,"b":2}"#), settings(r#"{"b":2.0,"c":3}"#)).unwrap();
        assert_eq!(canonical::to_string(&merged), r#"{"a":1,"b":2,"c":3}"#);
        let error = merge(settings(r#"{"a":1}"#), settings(r#"{"a":2}"#)).unwrap_err();
        assert_eq!(error.to_string(), "it has 2 as a, but the stage has 1");
    }

    #[test]
    fn a_setting_cannot_take_a_key_of_the_manifest_or_count_in_fractions() {
        assert!(check_settings(&settings(r#"{"epochs":3.0,"steps":null}"#)).is_ok());
        for json in [r#"{"format":"x"}"#, r#"{"epochs":1.5}"#, r#"{"steps":-1}"#, r#"{"steps":"9"}"#] {
            assert!(check_settings(&settings(json)).is_err(), "{json}");
        }
    }
}
