//! How two environments differ, as JSON reports give it.

use schemars::JsonSchema;
use serde::Serialize;

use crate::host::environment::Contrast;

/// One thing in which two environments differ.
#[derive(Serialize, JsonSchema)]
pub struct ContrastOutput {
    /// What differs, such as a package's version.
    pub name: String,
    /// Its value in the rerun, or in the second run.
    pub present: String,
    /// Its value in the recorded run, or in the first run.
    pub recorded: String,
}

impl From<&Contrast> for ContrastOutput {
    fn from(contrast: &Contrast) -> Self {
        Self {
            name: contrast.name.clone(),
            present: contrast.present.clone(),
            recorded: contrast.recorded.clone(),
        }
    }
}
