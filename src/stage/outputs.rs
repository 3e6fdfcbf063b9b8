//! Tells what a stage wrote from what was lying there already.

use std::{collections::BTreeMap, path::Path, time::Duration};

use ledger_schema::{
    Artifact,
    body::{Output, Spec},
};
use rayon::prelude::*;

use super::{Job, Products, StageOutputError, Workspace, sides};
use crate::{
    base::{
        error::Result,
        notice,
        os::{files, files::Stamp, signals},
    },
    formats::diff::{self, Terms},
    store::objects::{Scan, Scanner, Stamps},
};

/// The file metadata of each output before the stage ran, in the order of the spec.
pub struct OldOutputs(Vec<OldOutput>);

struct OldOutput {
    stamps: Stamps,
    /// The stamp of the link itself, if the output was one.
    link: Option<Stamp>,
}

impl OldOutputs {
    /// Notes what stands at the job's outputs, and waits until any write there would show.
    pub fn note(job: &Job, workspace: &Workspace) -> Result<Self> {
        // A new link rightly leads to old files.
        if job.declaration().makes_links {
            return Ok(Self(Vec::new()));
        }
        let selection = workspace.output_selection(&job.spec)?;
        let mut outputs = Vec::new();
        for output in &job.spec.outputs {
            let place = workspace.locate(&output.path);
            outputs.push(OldOutput {
                stamps: selection.stamps(&output.path, &place)?,
                link: link_stamp(&place),
            });
        }
        // Within one tick of the file system's clock, a rewrite could pass for no write at all.
        let stamps = outputs.iter().flat_map(|output| output.stamps.values().chain(&output.link));
        std::thread::sleep(stamps.map(Stamp::settles_in).max().unwrap_or(Duration::ZERO));
        Ok(Self(outputs))
    }

    /// Hashes the outputs, each of which must be there and be new. In a replay, `recorded` has those of the record.
    pub fn collect(
        self,
        spec: &Spec,
        recorded: &[Artifact],
        workspace: &Workspace,
        scanner: Scanner<'_>,
    ) -> Result<Products> {
        let mut made_links = Vec::new();
        let mut followed_links = Vec::new();
        let mut leftovers = Vec::new();
        for (output, old) in spec.outputs.iter().zip(self.0) {
            let link = link_stamp(&workspace.locate(&output.path));
            if link.is_some() && link != old.link {
                made_links.push(output.path.clone());
                continue;
            }
            if link.is_some() {
                followed_links.push(output.path.clone());
            }
            leftovers.extend(leftovers_in(output, &old.stamps, workspace, scanner)?);
        }
        let scan_output = |(position, output)| scan(output, recorded.get(position), workspace, scanner);
        let outputs = spec.outputs.par_iter().enumerate().map(scan_output).collect::<Result<_>>()?;
        Ok(Products {
            outputs,
            leftovers,
            made_links,
            followed_links,
            warnings: Vec::new(),
            metrics: BTreeMap::new(),
        })
    }
}

fn link_stamp(place: &Path) -> Option<Stamp> {
    let metadata = place.symlink_metadata().ok()?;
    metadata.is_symlink().then(|| Stamp::of(&metadata))
}

/// Lists the old files at an output that the stage did not touch. It fails if that is all of the output, unless the
/// output persists.
fn leftovers_in(
    output: &Output,
    before: &Stamps,
    workspace: &Workspace,
    scanner: Scanner<'_>,
) -> Result<Vec<String>> {
    if before.is_empty() {
        return Ok(Vec::new());
    }
    let path = &output.path;
    let place = workspace.locate(path);
    let after = scanner.selection.stamps(path, &place)?;
    // An empty folder holds nothing old, and a stage may well have nothing to put there.
    if after == *before && !files::is_empty_folder(&place) {
        if !output.persist {
            return Err(StageOutputError::Untouched { path: path.clone() }.into());
        }
        if !place.is_dir() {
            return Ok(vec![path.to_string()]);
        }
    }
    let mut leftovers = Vec::new();
    for (name, stamp) in &after {
        let is_output_itself = name.as_bytes().is_empty();
        if !is_output_itself && before.get(name) == Some(stamp) {
            leftovers.push(format!("{path}/{name}"));
        }
    }
    Ok(leftovers)
}

/// Hashes the bytes of an output, and also its content if its contract compares that. The content is read by the version
/// of `recorded`, or with none, by the newest.
pub fn scan(
    output: &Output,
    recorded: Option<&Artifact>,
    workspace: &Workspace,
    scanner: Scanner<'_>,
) -> Result<Scan> {
    let path = &output.path;
    let place = workspace.locate(path);
    let Some(mut scan) = scanner.scan(path, &place)? else {
        return Err(StageOutputError::Unwritten { path: path.clone() }.into());
    };
    if output.compare.looks_inside() {
        let terms = match recorded {
            Some(recorded) => Terms::recorded(output, recorded),
            None => Terms::from(output),
        };
        scan.artifact.content_version = terms.version;
        let content = diff::content_digest(&sides::scanned(&scan, &place), path.as_str(), terms);
        // An interruption must not pass for a file whose content cannot be read.
        signals::check()?;
        scan.artifact.content = match content {
            Ok(digest) => Some(digest),
            // The run's work is done, and must not be lost over this.
            Err(error) => {
                notice::warn(format_args!("{path} has no content digest: {error}"));
                None
            }
        };
    }
    Ok(scan)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        stage::testing::{TestProject, job, spec},
        store::objects::Selection,
    };

    /// Collects the output `out` after `work` has run.
    fn collect_after(project: &TestProject, work: impl FnOnce()) -> Result<Products> {
        let job = job(spec(&[], &["out"]));
        let old = OldOutputs::note(&job, &project.workspace)?;
        work();
        old.collect(&job.spec, &[], &project.workspace, Scanner::new(&Selection::default()))
    }

    #[test]
    fn an_output_that_is_missing_or_old_is_refused() {
        let project = TestProject::new();
        let error = collect_after(&project, || {}).err().unwrap();
        assert!(matches!(error.fact(), Some(StageOutputError::Unwritten { .. })));

        project.write("out", "old");
        let error = collect_after(&project, || {}).err().unwrap();
        assert!(matches!(error.fact(), Some(StageOutputError::Untouched { .. })));
    }

    #[test]
    fn untouched_files_in_an_output_folder_are_leftovers() {
        let project = TestProject::new();
        project.write("out/kept", "old");
        project.write("out/rewritten", "old");
        let products = collect_after(&project, || project.write("out/rewritten", "new")).unwrap();
        assert_eq!(products.leftovers, ["out/kept"]);
    }
}
