//! `acquire`: takes a data set into the project, and records what it is, who made it and when it was first seen.

mod link;

use std::{fs, path::Path};

use ledger_schema::{
    StagePath,
    body::{Credit, Phase, SourceAcquired, SourceRejected, Verdict},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use stagelog_replay::{plan, protocol::Standing};

use super::{check_pin, parse_pin};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice,
        os::files,
        settings::Invalid,
    },
    host::{download, download::Download},
    kinds::data_set::DataSet,
    stage::{Context, Declaration, Input, Judgement, Kind, Recording, Rerun, hooks::Judge},
    store::objects::Scan,
};

const REFETCH: &str = "`replay --refetch` downloads it again";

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
        Declaration {
            inputs: Vec::from_iter(self.path.as_deref()),
            makes_links: true,
            judge: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(
            self.path.is_some() != self.url.is_some(),
            "url",
            "the stage needs either a `path` or a `url`",
        )?;
        Invalid::unless(!self.link || self.path.is_some(), "link", "only a `path` can be linked")?;
        let is_url = self.path.as_ref().is_some_and(|path| path.contains("://"));
        Invalid::unless(!is_url, "path", "that is a URL; give it as `url`")?;
        let invalid = |key| move |error: Error| Invalid { key, message: error.message };
        self.url.as_deref().map(download::parse_url).transpose().map_err(invalid("url"))?;
        parse_pin(self.sha256.as_deref()).map(drop).map_err(invalid("sha256"))
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let (path, place) = context.output()?;
        if let Some(url) = &self.url {
            return match context.recording() {
                Some(recording) => self.download(url, path, &place, context, recording),
                None => self.replay_download(url, path, &place, context),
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
    /// A copy from the store shows that the record is whole, not that the server still has those bytes.
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        let (outputs, is_copy) =
            (&rerun.recorded.finished.outputs, self.url.is_some() && !rerun.run_options.refetch);
        Ok(match rerun.exactly() {
            judgement if is_copy && judgement.verdict.passes() => Judgement {
                outputs: outputs.iter().map(|output| plan::unjudged(output, Verdict::Observed)).collect(),
                clues: vec![format!("it was taken from the store; {REFETCH}")],
                ..Judgement::of(Verdict::Observed)
            },
            judgement => judgement,
        })
    }
}

impl Acquire {
    /// Checks a data set, and gives its event with the weaker phase.
    fn describe(&self, path: &StagePath, data: &Input<'_>) -> Result<SourceAcquired> {
        let artifact = &data.scan.artifact;
        check_pin(self.sha256.as_deref(), artifact)?;
        let members = if DataSet::fits(data) { DataSet::open(data)?.members() } else { Vec::new() };
        let size = if data.scan.manifest.is_some() {
            members.iter().map(|member| member.size).sum()
        } else {
            artifact.size
        };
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

    /// Downloads to `place`, by way of the folder `partial`.
    fn fetch(&self, url: &str, partial: &Path, place: &Path, context: &Context<'_>) -> Result<()> {
        let download =
            Download { url: download::parse_url(url)?, pin: parse_pin(self.sha256.as_deref())?, partial };
        let moved = context.move_out(&download.run()?, place);
        files::remove(partial);
        moved
    }

    fn download(
        &self,
        url: &str,
        path: &StagePath,
        place: &Path,
        context: &mut Context<'_>,
        recording: &Recording<'_>,
    ) -> Result<()> {
        let partial = context.lasting_scratch(path.as_str());
        let began_earlier = adopt_partial(&partial, url, recording.download_lock()?)?;
        self.fetch(url, &partial, place, context)?;
        let scan = look(path, place, context)?;
        let object = scan.artifact.object();
        let mut acquired =
            self.describe(path, &Input { place: place.to_owned(), scan: &scan }).inspect_err(|_| {
                context.emit(SourceRejected::builder().url(url).sha256(object.digest).build());
            })?;

        // The log does not list what stood here, or what folders held.
        let stood_here =
            context.look(path, &context.locate(path))?.is_some_and(|old| old.artifact.object() == object);
        let doubt = match began_earlier {
            true => Some("a part of it arrived before the lock"),
            false => {
                (stood_here || recording.has_had(&object)?).then_some("this project had its bytes already")
            }
        };
        context.publish()?;
        recording.report_source(object.digest, |standing| {
            let why = match (standing, doubt) {
                (Standing::Confirms(_), Some(doubt)) => doubt.to_owned(),
                (Standing::Confirms(lock), None) => {
                    (acquired.phase, acquired.lock) = (Some(Phase::LockedConfirmation), Some(lock));
                    standing.to_string()
                }
                _ => standing.to_string(),
            };
            acquired.phase.inspect(|phase| notice::note(format_args!("{path} is {phase}: {why}")));
            acquired.into()
        })
    }

    fn replay_download(
        &self,
        url: &str,
        path: &StagePath,
        place: &Path,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let (run, objects) = context.replayed().expect("a run that is not recorded is replayed");
        if context.run_options().refetch {
            self.fetch(url, context.scratch()?.path(), place, context)?;
        } else if run.spec().no_store {
            return Err(Error::unavailable("no copy was stored").old_hint(REFETCH));
        } else {
            objects.check_out(&run.finished.outputs[0], place).map_err(|error| error.old_hint(REFETCH))?;
        }
        let mut acquired =
            self.describe(path, &Input { place: place.to_owned(), scan: &look(path, place, context)? })?;
        // These are about the log, and its rules have checked them.
        if let Some(SourceAcquired { phase, lock, .. }) = run.reported(SourceAcquired::KIND).next() {
            (acquired.phase, acquired.lock) = (phase, lock);
        }
        context.emit(acquired);
        Ok(())
    }
}

/// Keeps what has arrived in `partial` only if it is from `url`. Says whether it began under another lock, or none.
fn adopt_partial(partial: &Path, url: &str, lock: Option<u64>) -> Result<bool> {
    let file = partial.join("origin.json");
    let origin =
        fs::read(&file).ok().and_then(|text| serde_json::from_slice::<(String, Option<u64>)>(&text).ok());
    if let Some((_, earlier)) = origin.filter(|(earlier, _)| earlier == url && download::arrived(partial) > 0)
    {
        return Ok(earlier != lock);
    }
    files::remove(partial);
    files::create_folder(partial)?;
    fs::write(&file, json!([url, lock]).to_string()).doing("write", &file).map(|()| false)
}

fn look(path: &StagePath, place: &Path, context: &Context<'_>) -> Result<Scan> {
    context.look(path, place)?.ok_or_else(|| Error::failed(format!("the download of {path} has vanished")))
}
