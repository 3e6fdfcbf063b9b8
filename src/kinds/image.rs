//! `image`: pins a reference that can move to an image that cannot.

use ledger_schema::body::{ImageResolved, Verdict};
use serde::{Deserialize, Serialize};
use stagelog_replay::history::Success;

use crate::{
    base::{
        error::{Error, Result},
        notice,
        settings::Invalid,
    },
    host::docker::{Engine, archive},
    stage::{
        Context, Declaration, Judgement, Kind, Outputs, Rerun, RunOptions, Workspace,
        hooks::{Judge, Recheck},
    },
};

/// Pins a container image.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Image {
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

impl Kind for Image {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            inputs: Vec::from_iter(self.archive.as_deref()),
            outputs: Outputs::None,
            gives_image: true,
            recheck: Some(self),
            judge: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(
            self.reference.is_some() || self.archive.is_some(),
            "ref",
            "the stage needs a `ref` or an `archive`",
        )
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

impl Recheck for Image {
    fn recheck(&self, last: &Success, _: &Workspace, run_options: &RunOptions) -> Result<Vec<String>> {
        let (Some(reference), Some(pinned)) = (self.engine_reference(), last.image()) else {
            return Ok(Vec::new());
        };
        let engine = Engine::connect()?;
        let Some(id) = engine.locate(&pinned)? else {
            return Ok(vec![gone(&pinned)]);
        };
        let moved = engine.resolve(reference)?.filter(|now| now.id != id).map(|now| moved(&pinned, &now));
        moved
            .iter()
            .filter(|_| !run_options.follow_tags)
            .for_each(|moved| notice::warn(format_args!("{moved}; {FOLLOW}")));
        Ok(Vec::from_iter(moved.filter(|_| run_options.follow_tags)))
    }
}

impl Judge for Image {
    /// What a tag stood for on some day cannot be derived again. That the image is here can be seen.
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        let verdict = if self.archive.is_some() { Verdict::Identical } else { Verdict::Observed };
        Ok(rerun.misreport().unwrap_or(Judgement::of(verdict)))
    }
}

const FOLLOW: &str = "the pin stays until `stagelog run --follow-tags`";

pub(super) fn gone(image: &ImageResolved) -> String {
    format!("its image {:.19} is no longer on the Docker engine", image.id.to_string())
}

fn moved(pinned: &ImageResolved, now: &ImageResolved) -> String {
    format!("{} has moved from {:.19} to {:.19}", now.reference, pinned.id.to_string(), now.id.to_string())
}

impl Image {
    fn engine_reference(&self) -> Option<&str> {
        self.reference.as_deref().filter(|_| self.archive.is_none())
    }

    fn pin(&self, reference: &str, context: &Context<'_>) -> Result<ImageResolved> {
        let engine = Engine::connect()?;
        let earlier =
            context.last_run()?.and_then(|last| last.image()).filter(|image| image.reference == reference);
        let image = match earlier.filter(|_| !context.run_options().follow_tags) {
            Some(pinned) => {
                let now = engine.resolve(reference)?.filter(|_| context.recording().is_some());
                let id = engine.id_of(&pinned).map_err(|error| match &now {
                    Some(_) => error.old_hint(format!(
                        "load that image again, or pin what {reference} is now with --follow-tags"
                    )),
                    None => error,
                })?;
                now.filter(|now| now.id != id)
                    .inspect(|now| notice::warn(format_args!("{}; {FOLLOW}", moved(&pinned, now))));
                pinned
            }
            None => engine.require(reference)?,
        };
        match self
            .platform
            .as_deref()
            .filter(|wanted| !archive::is_platform(image.platform.as_deref(), wanted))
        {
            Some(wanted) => Err(Error::unavailable(format!(
                "{reference} is for {}, not {wanted}",
                image.platform.unwrap_or_default()
            ))
            .old_hint(format!("use `docker pull --platform {wanted}`"))),
            None => Ok(image),
        }
    }
}
