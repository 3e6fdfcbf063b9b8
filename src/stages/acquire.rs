//! `acquire`: takes a data set into the project, and records what it is and who made it.

use ledger_schema::body::{Credit, SourceAcquired};
use serde::{Deserialize, Serialize};

use super::{Invalid, Stage, check_pin, parse_pin};
use crate::{data::source::Source, error::Result, executor::Context};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acquire {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    doi: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    authors: Vec<String>,
    #[serde(alias = "licence", skip_serializing_if = "Option::is_none")]
    license: Option<String>,
}

impl Stage for Acquire {
    fn inputs(&self) -> Vec<&str> {
        vec![&self.path]
    }

    fn validate(&self) -> Result<(), Invalid> {
        parse_pin(self.sha256.as_deref())
            .map(drop)
            .map_err(|error| Invalid { key: "sha256", message: error.to_string() })
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let input = context.input(0)?;
        let artifact = &input.scan.artifact;
        check_pin(self.sha256.as_deref(), artifact)?;
        let members = if Source::fits(&input) { Source::open(&input)?.members() } else { Vec::new() };
        let size = if input.scan.manifest.is_some() {
            members.iter().map(|member| member.size).sum()
        } else {
            artifact.size
        };

        let (path, place) = context.output()?;
        context.copy(&input, &place)?;
        let credit = Credit::builder()
            .maybe_doi(self.doi.clone())
            .authors(self.authors.clone())
            .maybe_license(self.license.clone());
        let acquired = SourceAcquired::builder()
            .path(path.as_str())
            .sha256(artifact.digest)
            .size(size)
            .pinned(self.sha256.is_some());
        context.emit(acquired.credit(credit.build()).members(members).build());
        Ok(())
    }
}
