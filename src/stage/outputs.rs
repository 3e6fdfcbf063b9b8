//! Tells what a stage wrote from what was lying there already.

use ledger_schema::{
    StagePath,
    body::{Output, Spec},
};
use rayon::prelude::*;

use super::{Job, Products, Workspace};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        os::{files, signals},
        text,
    },
    formats::diff,
    stage::sides,
    store::objects::{Scan, Scanner, Stamps},
};

/// How each output looked before the stage ran.
pub struct OldOutputs(Vec<Stamps>);

impl OldOutputs {
    pub fn note(Job { spec, kind, .. }: &Job, workspace: &Workspace) -> Result<Self> {
        if kind.declaration().makes_links {
            // A new link rightly leads to old files.
            return Ok(Self(Vec::new()));
        }
        let selection = workspace.output_selection(spec)?;
        let stamps =
            spec.outputs.iter().map(|output| selection.stamps(&output.path, &workspace.locate(&output.path)));
        let stamps = stamps.collect::<Result<Vec<_>>>()?;
        // Within one tick of the file system's clock, a rewrite could pass for no write at all.
        let unsettled = stamps.iter().flat_map(Stamps::values).map(|stamp| stamp.settles_in()).max();
        std::thread::sleep(unsettled.unwrap_or_default());
        Ok(Self(stamps))
    }

    /// Hashes the outputs, each of which must be there and be new.
    pub fn collect(self, spec: &Spec, workspace: &Workspace, scanner: Scanner<'_>) -> Result<Products> {
        let mut leftovers = Vec::new();
        for (output, before) in spec.outputs.iter().zip(self.0).filter(|(_, before)| !before.is_empty()) {
            let (path, place) = (&output.path, workspace.locate(&output.path));
            let after = scanner.selection.stamps(path, &place)?;
            // An empty folder holds nothing old, and a stage may well have nothing to put there.
            if after == before && !files::is_empty_folder(&place) {
                return Err(Error::failed(format!("the stage did not write {path}: what is there is from before"))
                    .old_hint("check the output's name; if the command skips finished work, delete the old output first"));
            }
            let untouched = after
                .iter()
                .filter(|(name, stamp)| !name.as_bytes().is_empty() && before.get(name) == Some(stamp));
            leftovers.extend(untouched.map(|(name, _)| format!("{path}/{name}")));
        }
        if !leftovers.is_empty() {
            notice::warn(format_args!(
                "these count as output, but are from before: {}",
                text::some_of(&leftovers, 5)
            ));
        }
        let outputs = spec.outputs.par_iter().map(|output| scan(output, workspace, scanner));
        Ok(Products { outputs: outputs.collect::<Result<_>>()?, leftovers })
    }
}

/// Hashes an output, and also its content where its contract goes by that.
pub fn scan(output: &Output, workspace: &Workspace, scanner: Scanner<'_>) -> Result<Scan> {
    let (path, place) = (&output.path, workspace.locate(&output.path));
    let mut scan = scanner.scan(path, &place)?.ok_or_else(|| unwritten(path))?;
    if output.compare.looks_inside() {
        let content = diff::content_digest(&sides::scanned(&scan, &place), path.as_str(), &output.volatile);
        signals::check()?;
        // The run's work is done, and must not be lost over this.
        let warn = |error: &Error| notice::warn(format_args!("{path} has no content digest: {error}"));
        scan.artifact.content = content.inspect_err(warn).ok();
    }
    Ok(scan)
}

pub fn unwritten(path: &StagePath) -> Error {
    Error::failed(format!("the stage did not write {path}")).old_hint("check the output's name")
}
