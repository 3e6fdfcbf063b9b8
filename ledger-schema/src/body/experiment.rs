//! What runs of one stage differ in, and how one stands for another.

use std::fmt;

use serde_json::Value;

use crate::{RunId, StageName, StagePath, text::is_default};

record! {
    /// A value that a stage depends on.
    Parameter {
        /// The file that it comes from. It is absent for an axis of a sweep.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub file: Option<StagePath>,
        /// Its dotted key.
        pub key: String,
        /// Its value. What no JSON number can hold is a string.
        pub value: Value,
        /// The value in YAML, where canonical JSON cannot tell it from another, as with 1.0 and 1.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub text: Option<String>,
    }
}

impl Parameter {
    /// Spells the value so that two which differ are spelled differently.
    pub fn spelled(&self) -> String {
        match &self.text {
            Some(text) => text.clone(),
            None => self.value.to_string(),
        }
    }
}

record! {
    /// What must hold of another stage's latest success before a stage may start.
    StageRule {
        /// The stage that is judged.
        pub stage: StageName,
        /// A metric of it, which must be a number within `min` and `max`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub metric: Option<String>,
        /// The least value that passes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub min: Option<f64>,
        /// The greatest value that passes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max: Option<f64>,
        /// A whole rerun of it must have passed, and none may have diverged.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub replayed: bool,
    }
}

impl fmt::Display for StageRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut demands = Vec::new();
        if let Some(metric) = &self.metric {
            demands.extend(self.min.map(|min| format!("{metric} of at least {min}")));
            demands.extend(self.max.map(|max| format!("{metric} of at most {max}")));
        }
        if self.replayed {
            demands.push("a passed replay".to_owned());
        }
        write!(f, "{} must have {}", self.stage, demands.join(" and "))
    }
}

record! {
    /// Points to the run of a stage whose outputs a later one took, instead of running its command.
    #[derive(Eq, PartialOrd, Ord)]
    ReusedRun {
        /// The run that it was part of.
        pub run: RunId,
        /// The name that the stage had in it.
        pub stage: StageName,
    }
}
