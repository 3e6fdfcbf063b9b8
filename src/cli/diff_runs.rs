//! `diff --runs`.

use ledger_schema::{
    Artifact,
    body::{Difference, Verdict},
};
use serde::Serialize;
use serde_json::json;
use stagelog_replay::lineage::{self, Change, Lineage, Role};

use super::{CommonOptions, terminal, verdicts};
use crate::{
    audit::audited,
    base::{
        error::{Error, Exit, Result},
        text,
    },
    formats::{diff, diff::Terms},
    host::{environment, environment::Contrast},
    stage::sides,
    store::objects::Objects,
    views::tone::Tone,
};

const WIDTH: usize = 9;
const SHOWN_DETAILS: usize = 3;

#[derive(Serialize)]
struct Stage<'a> {
    name: &'a str,
    role: Role,
    reasons: &'a [String],
    after: Vec<&'a str>,
    inputs: Vec<File<'a>>,
    outputs: Vec<File<'a>>,
    environment: Vec<Contrast>,
}

#[derive(Serialize)]
struct File<'a> {
    path: &'a str,
    digests: [ledger_schema::Digest; 2],
    /// Absent unless both versions are stored.
    verdict: Option<Verdict>,
    details: Vec<Difference>,
}

pub fn execute(starts: [&str; 2], common: &CommonOptions) -> Result<Exit> {
    let ledger = common.open()?;
    let runs = ledger.locked(|locked| Ok([locked.run(starts[0])?, locked.run(starts[1])?]))?;
    let (_, lineage) = audited::lineage(&ledger, None)?;
    if let Some(run) = runs.iter().find(|&&run| lineage.steps().iter().all(|step| step.run.run != run)) {
        return Err(Error::bad_input(format!("no stage succeeded in the run {run:.8}"))
            .old_hint("`stagelog log --kind stage.finished` lists the runs that can be compared"));
    }
    let changes = lineage::compare_runs(&lineage, runs);
    let stages: Vec<_> = changes.iter().map(|change| describe(change, &lineage, ledger.objects())).collect();
    let are_same = changes.iter().all(|change| change.role == Role::Absorbed);
    let verdict = match are_same {
        true if stages.iter().all(|stage| stage.outputs.is_empty()) => Verdict::Identical,
        true => Verdict::SameContent,
        false => Verdict::Diverged,
    };
    if common.json {
        terminal::json(&json!({ "ok": are_same, "verdict": verdict, "runs": runs, "stages": stages }));
    } else {
        stages.iter().for_each(print);
        are_same.then(|| {
            terminal::verdict(Tone::Good, verdict, WIDTH, "every stage has the same result in both")
        });
    }
    Ok(if are_same { Exit::Success } else { Exit::Failed })
}

fn describe<'a>(change: &'a Change, lineage: &'a Lineage, objects: &Objects) -> Stage<'a> {
    let (inputs, outputs, environment) = Default::default();
    let after = change.after.iter().map(|name| name.as_str()).collect();
    let mut stage = Stage {
        name: change.name.as_str(),
        role: change.role,
        reasons: &change.reasons,
        after,
        inputs,
        outputs,
        environment,
    };
    let [Some(a), Some(b)] = change.steps.map(|step| step.map(|step| &lineage.steps()[step].run)) else {
        return stage;
    };

    let file = |(old, new): (&'a Artifact, &'a Artifact)| {
        let declared = b.spec().outputs.iter().find(|output| output.path == new.path);
        let terms = declared.map_or(Terms { contract: Default::default(), volatile: &[] }, Terms::from);
        let found = || {
            diff::compare(
                &sides::stored(old, objects)?,
                &sides::stored(new, objects)?,
                new.path.as_str(),
                terms,
            )
        };
        let found = found().ok();
        let details =
            found.iter().flat_map(|found| &found.differences).take(SHOWN_DETAILS).cloned().collect();
        File {
            path: new.path.as_str(),
            digests: [old.digest, new.digest],
            verdict: found.map(|found| found.verdict),
            details,
        }
    };
    let differing = |old: &'a [Artifact], new: &'a [Artifact]| {
        let partner = move |new: &'a Artifact| Some((old.iter().find(|old| old.path == new.path)?, new));
        new.iter().filter_map(partner).filter(|(old, new)| !old.is_same_as(new))
    };
    stage.outputs = differing(&a.finished.outputs, &b.finished.outputs).map(file).collect();
    if change.role == Role::Cause {
        // What came from another stage is shown there.
        let is_own = |(_, new): &(&Artifact, &Artifact)| {
            change.steps[1]
                .is_some_and(|step| !lineage.descent(&lineage.steps()[step], new).sources.is_empty())
        };
        stage.inputs = differing(&a.started.inputs, &b.started.inputs).filter(is_own).map(file).collect();
        let [a, b] = [a, b].map(|run| (&run.started.environment, run.started.image.as_ref()));
        stage.environment = environment::contrasts(a, b);
    }
    stage
}

fn print(stage: &Stage<'_>) {
    let (tone, word) = match stage.role {
        Role::Cause => (Tone::Bad, "cause"),
        Role::Effect => (Tone::Doubtful, "effect"),
        _ => (Tone::Neutral, "absorbed"),
    };
    let after = (!stage.after.is_empty()).then(|| format!("it follows {}", text::some_of(&stage.after, 5)));
    let reasons: Vec<_> = stage.reasons.iter().cloned().chain(after).collect();
    terminal::verdict(tone, word, WIDTH, format_args!("{}: {}", stage.name, reasons.join("; ")));
    let detail = |text: String| terminal::line(format_args!("{:WIDTH$}   {text}", ""));
    for (side, files) in [("input", &stage.inputs), ("output", &stage.outputs)] {
        for File { path, digests: [old, new], verdict, details } in files {
            detail(format!(
                "{side} {path}: {old:.12} → {new:.12}{}",
                verdict.map_or(", not both stored".to_owned(), |verdict| format!(", {verdict}"))
            ));
            details.iter().for_each(|difference| detail(format!("  {difference}")));
        }
    }
    verdicts::print_contrasts(&stage.environment, ["first", "second"], detail);
}
