//! `acquire`: takes a data set into the project, and records what it is, who made it and when it was first seen.

mod error;
mod from_url;
mod link;

use ledger_schema::{
    StagePath,
    body::{Credit, Phase, SourceAcquired, Verdict},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::plan;

pub use error::AcquireError;

use self::from_url::UrlAcquisition;
use super::{check_pin, check_pin_spelling, data_set::DataSet, invalid};
use crate::{
    base::{error::Result, settings::Invalid},
    host::download,
    stage::{Context, Declaration, Input, Judgement, Kind, Rerun, hooks::Judge},
};

/// Copies or downloads a data set, and records where it came from.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Acquire {
    /// A data set on this host.
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    /// A file to download, in place of `path`.
    #[serde(skip_serializing_if = "Option::is_none")]
    url: Option<String>,
    /// Makes `out` a symbolic link to `path`, and not a copy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    link: bool,
    /// A pin for the data.
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    /// The data set's DOI.
    #[serde(skip_serializing_if = "Option::is_none")]
    doi: Option<String>,
    /// Who made the data set.
    #[serde(
        default,
        deserialize_with = "crate::base::settings::one_or_more",
        skip_serializing_if = "Vec::is_empty"
    )]
    #[schemars(with = "crate::base::settings::Texts")]
    authors: Vec<String>,
    /// The data set's licence.
    #[serde(alias = "licence", skip_serializing_if = "Option::is_none")]
    license: Option<String>,
}

impl Kind for Acquire {
    fn declaration(&self) -> Declaration<'_> {
        let inputs = match &self.path {
            Some(path) => vec![path.as_str()],
            None => Vec::new(),
        };
        Declaration { inputs, makes_links: true, judge: Some(self), ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        match (&self.path, &self.url) {
            (Some(_), Some(_)) | (None, None) => {
                return Err(invalid("url", "the stage needs either a `path` or a `url`"));
            }
            (Some(path), None) => {
                if path.contains("://") {
                    return Err(invalid("path", "that is a URL; give it as `url`"));
                }
            }
            (None, Some(url)) => {
                if self.link {
                    return Err(invalid("link", "only a `path` can be linked"));
                }
                download::parse_url(url).map_err(|error| invalid("url", error))?;
            }
        }
        check_pin_spelling("sha256", self.sha256.as_deref())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let (path, place) = context.output()?;
        if let Some(url) = &self.url {
            let acquisition = UrlAcquisition { settings: self, url, path, place: &place };
            return match context.recording() {
                Some(recording) => acquisition.record(context, recording),
                None => acquisition.replay(context),
            };
        }
        let input = context.input(0)?;
        let acquired = self.describe(path, &input)?;
        // A replay's inputs are gone when it ends, so a link would show nothing.
        if self.link && context.recording().is_some() {
            link::make(&input, path, &context.locate(path), &place)?;
        } else {
            context.copy(&input, &place)?;
        }
        context.emit(acquired);
        Ok(())
    }
}

impl Judge for Acquire {
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        let recorded_outputs = &rerun.recorded.finished.outputs;
        let is_from_the_store = self.url.is_some() && !rerun.run_options.refetch;
        let judgement = rerun.exactly();
        if !is_from_the_store || !judgement.verdict.passes() {
            return Ok(judgement);
        }
        // A copy from the store shows that the record is whole, not that the server still has those bytes.
        Ok(Judgement {
            outputs: recorded_outputs
                .iter()
                .map(|output| plan::unjudged(output, Verdict::Observed))
                .collect(),
            clues: vec!["it was taken from the store; `replay --refetch` downloads it again".to_owned()],
            ..Judgement::of(Verdict::Observed)
        })
    }
}

impl Acquire {
    /// Checks a data set, and returns its event. The event has the weaker phase, which only a download can raise.
    fn describe(&self, path: &StagePath, data: &Input<'_>) -> Result<SourceAcquired> {
        let artifact = &data.scan.artifact;
        check_pin(self.sha256.as_deref(), artifact)?;
        let members = if DataSet::fits(data) { DataSet::open(data)?.members() } else { Vec::new() };
        let is_folder = data.scan.manifest.is_some();
        let size = if is_folder { members.iter().map(|member| member.size).sum() } else { artifact.size };
        let credit = Credit::builder()
            .maybe_doi(self.doi.clone())
            .authors(self.authors.clone())
            .maybe_license(self.license.clone());
        let acquired = SourceAcquired::builder()
            .path(path.as_str())
            .sha256(artifact.digest)
            .size(size)
            .pinned(self.sha256.is_some())
            .credit(credit.build())
            .members(members)
            .maybe_url(self.url.clone())
            .linked(self.link)
            .phase(Phase::OpenedDevelopment);
        Ok(acquired.build())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refused_key(settings: &str) -> Option<&'static str> {
        let acquire: Acquire = toml::from_str(settings).unwrap();
        acquire.validate().err().map(|invalid| invalid.key)
    }

    #[test]
    fn the_data_has_exactly_one_origin() {
        assert_eq!(refused_key("path = 'd.zip'"), None);
        assert_eq!(refused_key(""), Some("url"));
        assert_eq!(refused_key("path = 'd.zip'\nurl = 'https://data.example/d.zip'"), Some("url"));
    }

    #[test]
    fn a_url_is_neither_a_path_nor_linked() {
        assert_eq!(refused_key("path = 'https://data.example/d.zip'"), Some("path"));
        assert_eq!(refused_key("url = 'https://data.example/d.zip'\nlink = true"), Some("link"));
    }
}
