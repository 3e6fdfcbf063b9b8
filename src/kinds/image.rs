//! `image`: pins a reference that can move to an image that cannot.

use ledger_schema::body::{ImageResolved, Verdict};
use serde::{Deserialize, Serialize};
use stagelog_replay::history::Success;

use super::invalid;
use crate::{
    base::{
        error::{Error, ErrorKind, Fact, Result},
        notice,
        settings::Invalid,
    },
    host::docker::{Engine, archive},
    stage::{
        Context, Declaration, Judgement, Kind, Outputs, Rerun, RunOptions, Workspace,
        hooks::{Judge, Recheck},
    },
};

/// The Docker engine does not have the image that the stage needs.
#[derive(Debug, thiserror::Error)]
pub enum ImagePinError {
    /// The pinned image cannot be found, although its reference stands for an image.
    #[error("{source}")]
    Replaced { reference: String, source: Error },
    #[error("{reference} is for {found}, not {wanted}")]
    WrongPlatform { reference: String, found: String, wanted: String },
}

impl Fact for ImagePinError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Replaced { source, .. } => source.kind(),
            Self::WrongPlatform { .. } => ErrorKind::Unavailable,
        }
    }
}

/// Pins a container image.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Image")]
pub struct ImageKind {
    /// A name or id that the engine has, or one of the archive's images.
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    reference: Option<String>,
    /// An OCI layout or the output of `docker save`, to read instead of asking the engine.
    #[serde(skip_serializing_if = "Option::is_none")]
    archive: Option<String>,
    /// Such as linux/arm64.
    #[serde(skip_serializing_if = "Option::is_none")]
    platform: Option<String>,
}

impl Kind for ImageKind {
    fn declaration(&self) -> Declaration<'_> {
        let inputs = match &self.archive {
            Some(archive) => vec![archive.as_str()],
            None => Vec::new(),
        };
        Declaration {
            inputs,
            outputs: Outputs::None,
            gives_image: true,
            recheck: Some(self),
            judge: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.reference.is_none() && self.archive.is_none() {
            return Err(invalid("ref", "the stage needs a `ref` or an `archive`"));
        }
        Ok(())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let image = match self.engine_reference() {
            Some(reference) => self.pin(reference, context)?,
            None => {
                let input = context.input(0)?;
                archive::resolve(&input.place, self.reference.as_deref(), self.platform.as_deref())
                    .map_err(|error| error.at(&input.scan.artifact.path))?
            }
        };
        context.emit(image);
        Ok(())
    }
}

impl Recheck for ImageKind {
    fn recheck(&self, last: &Success, _: &Workspace, run_options: &RunOptions) -> Result<Vec<String>> {
        let Some(reference) = self.engine_reference() else { return Ok(Vec::new()) };
        let Some(pinned) = last.image() else { return Ok(Vec::new()) };
        let engine = Engine::connect()?;
        let Some(pinned_id) = engine.locate(&pinned)? else {
            return Ok(vec![gone(&pinned)]);
        };
        if let Some(current) = engine.resolve(reference)?
            && current.id != pinned_id
        {
            if run_options.follow_tags {
                return Ok(vec![moved(&pinned, &current)]);
            }
            warn_of_move(&pinned, &current);
        }
        Ok(Vec::new())
    }
}

impl Judge for ImageKind {
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        // What a tag stood for on some day cannot be derived again. A replay can only see that the image is here.
        let verdict = if self.archive.is_some() { Verdict::Identical } else { Verdict::Observed };
        Ok(rerun.misreport().unwrap_or(Judgement::of(verdict)))
    }
}

impl ImageKind {
    /// Returns the reference that the Docker engine is asked for. With an archive, the engine is not asked.
    fn engine_reference(&self) -> Option<&str> {
        if self.archive.is_some() { None } else { self.reference.as_deref() }
    }

    /// Returns the image that the last run pinned for `reference`, or else the one that it stands for.
    fn pin(&self, reference: &str, context: &Context<'_>) -> Result<ImageResolved> {
        let engine = Engine::connect()?;
        let last_pin = context.last_run()?.and_then(|last| last.image());
        let image = match last_pin {
            Some(pinned) if pinned.reference == reference && !context.run_options().follow_tags => {
                check_still_here(&pinned, &engine, context)?;
                pinned
            }
            _ => engine.require(reference)?,
        };
        if let Some(wanted) = &self.platform
            && !archive::is_platform(image.platform.as_deref(), wanted)
        {
            return Err(ImagePinError::WrongPlatform {
                reference: reference.to_owned(),
                found: image.platform.unwrap_or_default(),
                wanted: wanted.clone(),
            }
            .into());
        }
        Ok(image)
    }
}

/// Makes sure that the engine still has a pinned image, and warns if its reference has moved to another.
fn check_still_here(pinned: &ImageResolved, engine: &Engine, context: &Context<'_>) -> Result<()> {
    let current = engine.resolve(&pinned.reference)?;
    let pinned_id = engine.id_of(pinned);
    // A replay cannot follow a tag, so what the reference stands for is of no use to it.
    if context.recording().is_some()
        && let Some(current) = current
    {
        let pinned_id = pinned_id
            .map_err(|source| ImagePinError::Replaced { reference: pinned.reference.clone(), source })?;
        if current.id != pinned_id {
            warn_of_move(pinned, &current);
        }
    } else {
        pinned_id?;
    }
    Ok(())
}

/// Returns the reason why a stage whose image has been removed is stale.
pub(super) fn gone(image: &ImageResolved) -> String {
    format!("its image {:.19} is no longer on the Docker engine", image.id.to_string())
}

fn moved(pinned: &ImageResolved, current: &ImageResolved) -> String {
    format!(
        "{} has moved from {:.19} to {:.19}",
        current.reference,
        pinned.id.to_string(),
        current.id.to_string()
    )
}

fn warn_of_move(pinned: &ImageResolved, current: &ImageResolved) {
    notice::warn(format_args!(
        "{}; the pin stays until `stagelog run --follow-tags`",
        moved(pinned, current)
    ));
}
