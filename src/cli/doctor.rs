//! `stagelog doctor`: lists the optional parts that this host has and lacks.

use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, common, exit::Exit, terminal};
use crate::{
    base::error::{Hint as _, Result},
    host::{survey, survey::OptionalPart},
    views::tone::Tone,
};

/// The width of the column that says `ok` or `missing`.
const WIDTH: usize = 7;

/// Say which optional parts this host has, and how to get the others
///
/// It exits 0 either way: a pipeline needs only the parts that its stages use.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog doctor")]
pub struct DoctorArgs;

/// What `stagelog doctor --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct DoctorOutput {
    /// Every optional part, whether this host has it or not.
    pub parts: Vec<DoctorPart>,
}

/// One optional part of a host.
#[derive(Serialize, JsonSchema)]
pub struct DoctorPart {
    /// The version or the path of the part, or else why it cannot be used.
    pub detail: String,
    /// How to get a missing part, or null if there is no advice. A part that is present has no such key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<Option<String>>,
    /// The name of the part, such as `Docker`.
    pub name: &'static str,
    /// Whether the part can be used.
    pub present: bool,
}

impl From<OptionalPart> for DoctorPart {
    fn from(OptionalPart { name, found }: OptionalPart) -> Self {
        match found {
            Ok(detail) => Self { detail, hint: None, name, present: true },
            Err(error) => Self { detail: error.to_string(), hint: Some(error.hint()), name, present: false },
        }
    }
}

impl DoctorArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let pipeline_file = common::pipeline_file(None)?;
        let project = common::project(pipeline_file.as_deref(), &common.ledger_folder(None)?)?;
        let parts = survey::optional_parts(project.root());
        if common.json {
            terminal::json(&DoctorOutput { parts: parts.into_iter().map(DoctorPart::from).collect() });
        } else {
            for part in &parts {
                print_part(part);
            }
        }
        Ok(Exit::Success)
    }
}

fn print_part(OptionalPart { name, found }: &OptionalPart) {
    match found {
        Ok(detail) => terminal::verdict(Tone::Good, "ok", WIDTH, format_args!("{name}: {detail}")),
        Err(error) => {
            terminal::verdict(Tone::Doubtful, "missing", WIDTH, format_args!("{name}: {error}"));
            if let Some(hint) = error.hint() {
                terminal::line(format_args!("{:WIDTH$}   {hint}", ""));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::slurm::SlurmError;

    #[test]
    fn only_a_missing_part_has_the_key_hint() {
        let json =
            |found| serde_json::to_string(&DoctorPart::from(OptionalPart { name: "Slurm", found })).unwrap();
        assert_eq!(json(Ok("23".to_owned())), r#"{"detail":"23","name":"Slurm","present":true}"#);
        assert_eq!(
            json(Err(SlurmError::NotInstalled { program: "sbatch".to_owned() }.into())),
            r#"{"detail":"sbatch is not on the PATH","hint":null,"name":"Slurm","present":false}"#
        );
    }
}
