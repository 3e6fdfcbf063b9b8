//! `acquire`: takes a data set into the project, and records what it is and who made it.

use ledger_schema::{
    Digest,
    body::{Credit, SourceAcquired},
};
use serde::{Deserialize, Serialize};

use super::{Invalid, Stage};
use crate::{
    data::source::Source,
    error::{Error, Result},
    executor::Context,
};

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

impl Acquire {
    /// Publishers write digests in either case, and some with a prefix.
    fn pin(&self) -> Result<Option<Digest>, ledger_schema::InvalidText> {
        self.sha256
            .as_ref()
            .map(|pin| pin.trim().to_lowercase().trim_start_matches("sha256:").parse())
            .transpose()
    }
}

impl Stage for Acquire {
    fn inputs(&self) -> Vec<&str> {
        vec![&self.path]
    }

    fn validate(&self) -> Result<(), Invalid> {
        self.pin().map(drop).map_err(|error| Invalid { key: "sha256", message: error.to_string() })
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let input = context.input(0)?;
        let artifact = &input.scan.artifact;
        let pin = self.pin()?;
        if let Some(pin) = pin.filter(|&pin| pin != artifact.digest) {
            return Err(Error::bad_input(format!(
                "{} has the SHA-256 {}, but is pinned to {pin}",
                artifact.path, artifact.digest
            ))
            .hint("fetch it again; change `sha256` only if you mean to use other data"));
        }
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
            .pinned(pin.is_some());
        context.emit(acquired.credit(credit.build()).members(members).build());
        Ok(())
    }
}
