//! Sorts the inputs of a `handoff` stage into its code, its payload and the files that the far side makes again.

use std::{collections::BTreeMap, fs};

use ledger_schema::ObjectType;

use super::{
    FreezeError, Handoff,
    archive::{self, CodeFiles},
    manifest::{self, ListedFile},
    plan::TrainingPlan,
};
use crate::{
    base::error::{Doing as _, Result},
    stage::{Context, Input},
};

pub struct HandoffContents<'a> {
    pub code: HandoffFiles<'a>,
    pub payload: HandoffFiles<'a>,
    pub to_rebuild: HandoffFiles<'a>,
}

impl<'a> HandoffContents<'a> {
    pub fn gather(settings: &Handoff, plan: &TrainingPlan, context: &Context<'a>) -> Result<Self> {
        let mut planned_payload = planned_inputs(plan, context).map_err(|error| settings.in_plan(error))?;
        let planned_to_rebuild = planned_payload.split_off(plan.payload_files.len());

        let to_rebuild = HandoffFiles::gather(&settings.rebuild_maps, planned_to_rebuild, context)?;
        let mut payload = HandoffFiles::gather(&settings.payload, planned_payload, context)?;
        let mut code = HandoffFiles::gather(&settings.code, Vec::new(), context)?;
        // A file that the far side makes again is not sent, although a wider pattern may match it too.
        for path in to_rebuild.inputs.keys() {
            code.inputs.remove(path);
            payload.inputs.remove(path);
        }
        Ok(Self { code, payload, to_rebuild })
    }
}

/// Returns the input for each of the plan's files, checked against what the plan says of it.
fn planned_inputs<'a>(plan: &TrainingPlan, context: &Context<'a>) -> Result<Vec<Input<'a>>> {
    // These inputs follow the spec's own, in the plan's order.
    let first_position = context.spec().inputs.len();
    let mut inputs = Vec::new();
    for (number, file) in plan.files().enumerate() {
        let input = context.input(first_position + number)?;
        file.check(&input.scan.artifact)?;
        inputs.push(input);
    }
    Ok(inputs)
}

/// Some files of a hand-off.
pub struct HandoffFiles<'a> {
    /// Each key is a path from the pipeline's folder. It is split into its names, to sort as the archive does.
    inputs: BTreeMap<Vec<String>, Input<'a>>,
}

impl<'a> HandoffFiles<'a> {
    fn gather(patterns: &[String], planned: Vec<Input<'a>>, context: &Context<'a>) -> Result<Self> {
        let mut inputs = BTreeMap::new();
        for input in context.matches(patterns)?.into_iter().chain(planned) {
            let artifact = &input.scan.artifact;
            let path = context.spec().folder.path_to(&artifact.path).unwrap_or(artifact.path.as_str());
            manifest::check_path(path)?;
            // A pattern matches only files, so a folder can have come only from the plan.
            if artifact.r#type == ObjectType::Tree {
                return Err(FreezeError::PlannedFolder { path: path.to_owned() }.into());
            }
            inputs.insert(path.split('/').map(str::to_owned).collect(), input);
        }
        Ok(Self { inputs })
    }

    pub fn has(&self, path: &str) -> bool {
        self.inputs.keys().any(|names| names.join("/") == path)
    }

    /// Lists the files as a manifest does.
    pub fn list(&self) -> Vec<ListedFile> {
        let mut listed = Vec::new();
        for (names, input) in &self.inputs {
            let artifact = &input.scan.artifact;
            listed.push(ListedFile { path: names.join("/"), bytes: artifact.size, sha256: artifact.digest });
        }
        listed
    }

    /// Returns the bytes of an archive of the files.
    pub fn pack(&self) -> Result<Vec<u8>> {
        let total_bytes: u64 = self.inputs.values().map(|input| input.scan.artifact.size).sum();
        if total_bytes > archive::MOST_BYTES {
            return Err(FreezeError::CodeTooLarge.into());
        }
        let mut files = CodeFiles::new();
        for (names, input) in &self.inputs {
            files.insert(names.join("/"), fs::read(&input.place).doing("read", &input.place)?);
        }
        archive::pack(&files)
    }
}
