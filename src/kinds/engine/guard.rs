//! Notices a candidate folder that is not as the ledger has it, and says what became of it.

use std::{fs, os::unix::fs::MetadataExt as _};

use stagelog_replay::models::Model;

use super::{
    Engine,
    candidate::{CONFIG, MANIFEST, PROFILE},
};
use crate::{
    base::{
        error::{Error, Result},
        hashing, text,
        text::some_of,
    },
    stage::Context,
};

/// Stops at a folder that is not exactly as the ledger has it, unless the user wants it set aside.
pub fn clear_place(engine: &Engine, models: &[Model], context: &Context<'_>) -> Result<()> {
    let path = &context.spec().outputs[0].path;
    let place = context.locate(path);
    let Some(found) = context.look(path, &place)? else { return Ok(()) };
    let model = models.iter().find(|model| model.candidate.path == *path);
    let finished = context
        .last_run()?
        .and_then(|last| last.finished.outputs.into_iter().find(|output| output.path == *path));
    // Until its first check, a candidate's small files are not final.
    let has_engine =
        |model: &Model| model.candidate.files.iter().all(|(name, &digest)| found.file(name) == Some(digest));
    let is_known = model.is_some_and(|model| {
        model.folder.map_or_else(|| has_engine(model), |folder| folder == found.artifact.digest)
    }) || finished.as_ref().is_some_and(|finished| finished.is_same_as(&found.artifact));
    if is_known || found.manifest.as_ref().is_some_and(|entries| entries.is_empty()) {
        return Ok(());
    }
    if context.run_options().set_aside {
        return context.set_aside(&place);
    }

    let names: Vec<_> = found.manifest.iter().flatten().map(|(name, _)| name.to_string()).collect();
    let size = |name: &String| {
        format!(
            "{name} ({})",
            indicatif::HumanBytes(fs::metadata(place.join(name)).map_or(0, |file| file.len()))
        )
    };
    let mut facts = vec![format!(
        "it has {}",
        if names.is_empty() {
            "no entries".into()
        } else {
            some_of(&names.iter().map(size).collect::<Vec<_>>(), 10)
        }
    )];
    let lacking: Vec<_> = [engine.backend.file(), MANIFEST, PROFILE, CONFIG]
        .into_iter()
        .filter(|name| found.file(name).is_none())
        .collect();
    facts.extend((!lacking.is_empty()).then(|| format!("it lacks {}", lacking.join(", "))));
    match model {
        Some(model)
            if model
                .candidate
                .files
                .iter()
                .any(|(name, &digest)| found.file(name).is_some_and(|found| found != digest)) =>
        {
            facts.push(shared_damage(model, models, context));
        }
        Some(_) => facts.extend(
            finished
                .iter()
                .flat_map(|finished| context.changes(finished, &found))
                .filter(|_| lacking.is_empty()),
        ),
        None => facts.push("the ledger has no build of it".to_owned()),
    }
    Err(Error::bad_input(format!(
        "{path} is partial or has changed, and is neither trusted nor overwritten: {}",
        facts.join("; ")
    ))
    .old_hint(
        "`stagelog run --set-aside` moves it out of the way; `reuse_from` adopts an engine that you trust",
    ))
}

/// Names every path that an edit to `damaged`'s engine has reached.
pub fn shared_damage(damaged: &Model, models: &[Model], context: &Context<'_>) -> String {
    let files = |model: &Model| {
        let paths = model
            .candidate
            .files
            .iter()
            .filter_map(|(name, &digest)| Some((model.candidate.path.join(name).ok()?, digest)));
        paths
            .filter_map(|(path, digest)| Some((fs::metadata(context.locate(&path)).ok()?, path, digest)))
            .collect::<Vec<_>>()
    };
    let mut changed = files(damaged);
    changed.retain(|(_, path, digest)| {
        hashing::hash_file(&context.locate(path)).is_ok_and(|found| found.digest != *digest)
    });
    let is_changed = |file: &fs::Metadata| {
        changed.iter().any(|(other, ..)| (other.dev(), other.ino()) == (file.dev(), file.ino()))
    };
    let sharing: Vec<_> = models
        .iter()
        .flat_map(files)
        .filter(|(file, ..)| is_changed(file))
        .map(|(_, path, _)| path.to_string())
        .collect();
    let unknown =
        changed.iter().map(|(file, ..)| file.nlink()).sum::<u64>().saturating_sub(sharing.len() as u64);
    let others = if unknown > 0 {
        format!(", and in {} elsewhere", text::count(unknown, "link"))
    } else {
        String::new()
    };
    format!(
        "the engine is no longer {:.12}, and the change is in {}{others}",
        damaged.engine,
        sharing.join(", ")
    )
}
