//! `stagelog diff --runs`.

use std::fmt::Display;

use stagelog_replay::lineage::Role;

use super::{CommonOptions, exit::Exit, terminal, verdicts};
use crate::{
    base::{error::Result, text},
    views::{
        run_diff,
        run_diff::{FileDiffOutput, StageDiffOutput},
        runs,
        tone::Tone,
    },
};

const WIDTH: usize = 9;

/// `first` and `second` start the ids of two runs.
pub fn execute(first: &str, second: &str, common: &CommonOptions) -> Result<Exit> {
    let output = run_diff::compare(&common.open()?, first, second)?;
    if common.json {
        terminal::json(&output);
    } else {
        for stage in &output.stages {
            print_stage(stage);
        }
        if output.ok {
            terminal::verdict(Tone::Good, output.verdict, WIDTH, "every stage has the same result in both");
        }
    }
    Ok(if output.ok { Exit::Success } else { Exit::Failed })
}

fn print_stage(stage: &StageDiffOutput) {
    let (tone, word) = match stage.role {
        Role::Cause => (Tone::Bad, "cause"),
        Role::Effect => (Tone::Doubtful, "effect"),
        _ => (Tone::Neutral, "absorbed"),
    };
    let mut reasons = stage.reasons.clone();
    if !stage.after.is_empty() {
        reasons.push(format!("it follows {}", text::some_of(&stage.after, 5)));
    }
    terminal::verdict(tone, word, WIDTH, format_args!("{}: {}", stage.name, reasons.join("; ")));
    for (name, values) in &stage.metrics {
        let [old, new] =
            values.each_ref().map(|value| value.as_ref().map_or_else(|| "none".to_owned(), runs::in_words));
        detail(format_args!("metric {name}: {old} → {new}"));
    }
    for input in &stage.inputs {
        print_file("input", input);
    }
    for output in &stage.outputs {
        print_file("output", output);
    }
    for line in verdicts::contrast_table(&stage.environment, "first", "second") {
        detail(line);
    }
}

fn print_file(role: &str, file: &FileDiffOutput) {
    let [old, new] = file.digests;
    let verdict = match file.verdict {
        Some(verdict) => verdict.to_string(),
        None => "not both stored".to_owned(),
    };
    detail(format_args!("{role} {}: {old:.12} → {new:.12}, {verdict}", file.path));
    for difference in &file.details {
        detail(format_args!("  {difference}"));
    }
}

fn detail(text: impl Display) {
    terminal::line(format_args!("{:WIDTH$}   {text}", ""));
}
