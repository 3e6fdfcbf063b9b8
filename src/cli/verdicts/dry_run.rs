//! Lists what a replay would run, for `--dry-run`.

use std::fmt::Display;

use ledger_schema::{
    KeyId, StageName,
    body::{ImageResolved, Spec},
};
use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::history::Success;

use crate::{
    base::{error::Error, json::sorted},
    cli::{pasted, terminal},
    rerun::{Replayer, RerunError, RerunWay},
    views::tone::Tone,
};

const WIDTH: usize = 9;

/// What `stagelog replay --dry-run --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ReplayDryRunOutput<'a> {
    /// This is always true.
    dry_run: bool,
    /// What would be done with each stage.
    stages: Vec<PreviewedStageOutput<'a>>,
}

/// What a replay would do with one stage.
#[derive(Serialize, JsonSchema)]
struct PreviewedStageOutput<'a> {
    /// The image in which the stage was recorded.
    #[serde(serialize_with = "sorted")]
    image: Option<&'a ImageResolved>,
    /// The key that signed the recorded run.
    keyid: KeyId,
    /// The stage's name.
    name: &'a StageName,
    /// Why the stage would not be run, and what would help.
    refusal: Option<String>,
    /// What the stage was asked to do.
    #[serde(serialize_with = "sorted")]
    spec: &'a Spec,
    /// How the stage would be replayed.
    way: RerunWay,
}

pub fn preview(replayer: &Replayer<'_>, runs: &[Success], json: bool) {
    let stages = runs.iter().map(|run| PreviewedStageOutput::of(replayer, run)).collect();
    let output = ReplayDryRunOutput { dry_run: true, stages };
    if json {
        terminal::json(&output);
        return;
    }
    for stage in &output.stages {
        stage.print();
    }
}

impl<'a> PreviewedStageOutput<'a> {
    fn of(replayer: &Replayer<'_>, run: &'a Success) -> Self {
        let preview = replayer.preview(run);
        Self {
            image: run.started.image.as_ref(),
            keyid: run.signer,
            name: &run.name,
            refusal: preview.refusal.as_ref().map(refusal_in_words),
            spec: run.spec(),
            way: preview.way,
        }
    }

    fn print(&self) {
        let tone = if self.refusal.is_some() { Tone::Doubtful } else { Tone::Neutral };
        terminal::verdict(tone, self.way.word(), WIDTH, self.name);
        match self.spec.params.get("run") {
            Some(command) => detail(command),
            None => detail(format_args!("{} {}", self.spec.kind, as_json(&self.spec.params))),
        }
        if let Some(image) = self.image {
            detail(format_args!("in {} ({:.19})", image.reference, image.id));
        }
        if !self.spec.variables.is_empty() {
            detail(format_args!("with {}", as_json(&self.spec.variables)));
        }
        if let Some(why) = &self.refusal {
            detail(format_args!("it would not run: {why}"));
        }
    }
}

fn refusal_in_words(error: &Error) -> String {
    let hint = match error.fact() {
        // The usual hint starts with a dry run, and this is one.
        Some(RerunError::Untrusted { .. }) => "pass --allow-commands to run it with your rights".to_owned(),
        _ => pasted::hint_of(error).unwrap_or_default(),
    };
    format!("{error}; {hint}")
}

fn as_json(map: &impl Serialize) -> String {
    serde_json::to_string(map).expect("a spec is plain JSON")
}

fn detail(text: impl Display) {
    terminal::line(format_args!("{:WIDTH$}   {text}", ""));
}
