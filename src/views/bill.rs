//! Gives a stage's run as a bill of materials for machine learning, in CycloneDX 1.6: the model, the data and code
//! behind it, the packages and images that made it, and the verdicts on each run.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    Digest, LedgerId, ObjectType,
    body::{LockedPackage, OriginKind},
};
use serde_json::{Value, json};
use stagelog_replay::{
    lineage::{Lineage, Step},
    reproductions::Reproduction,
};

use crate::{audit::works::WorkIndex, base::error::Result, stage, store::objects::Objects};

/// A source whose name ends so is a model.
const MODEL_ENDINGS: [&str; 5] = [".onnx", ".safetensors", ".gguf", ".keras", ".pt2"];
/// A source whose name ends so is code or settings. Any other is data.
const CODE_ENDINGS: [&str; 9] = [".py", ".sh", ".ipynb", ".r", ".jl", ".rs", ".toml", ".yaml", ".yml"];

pub struct BillOfMaterials<'a> {
    pub lineage: &'a Lineage,
    pub works: WorkIndex,
    pub ledger: LedgerId,
    pub objects: &'a Objects,
}

/// The components by their references, and what each of them needs.
#[derive(Default)]
struct BillParts {
    components: BTreeMap<String, Value>,
    needs: BTreeMap<String, BTreeSet<String>>,
}

impl BillOfMaterials<'_> {
    /// Returns the bill of the model that `model` has made.
    pub fn of(&self, model: &Step) -> Result<Value> {
        let mut parts = BillParts::default();
        let mut waiting = vec![model];
        while let Some(step) = waiting.pop() {
            if parts.needs.contains_key(&reference_of(step)) {
                continue;
            }
            let parents: Vec<_> =
                self.lineage.parents(step).into_iter().map(|at| &self.lineage.steps()[at]).collect();
            let mut needs = self.add_sources(step, &mut parts)?;
            needs.extend(parents.iter().map(|parent| reference_of(parent)));
            parts.needs.insert(reference_of(step), needs);
            parts.components.insert(reference_of(step), self.product(step));
            waiting.extend(parents);
        }

        let mut component = parts.components.remove(&reference_of(model)).expect("it was added first");
        component["type"] = json!("machine-learning-model");
        component["modelCard"] = model_card(model, &parts);
        let dependencies: Vec<_> = parts
            .needs
            .iter()
            .map(|(reference, needs)| json!({"ref": reference, "dependsOn": needs}))
            .collect();
        let tool = json!({"type": "application", "name": "stagelog", "version": env!("CARGO_PKG_VERSION")});
        Ok(json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {
                "component": component,
                "tools": {"components": [tool]},
                "properties": [property("ledger", self.ledger)],
            },
            "components": Vec::from_iter(parts.components.values()),
            "dependencies": dependencies,
        }))
    }

    /// Describes what a run has made, with its files and the verdicts on it.
    fn product(&self, step: &Step) -> Value {
        let run = &step.run;
        let mut files = Vec::new();
        for output in &run.finished.outputs {
            // The first part is the output itself. Other tools know no digest of a folder.
            let parts = self.lineage.parts(output).skip(usize::from(output.r#type == ObjectType::Tree));
            files.extend(
                parts.map(|(path, digest)| json!({"type": "file", "name": path, "hashes": hashes(digest)})),
            );
        }
        for (folder, install) in step.installs() {
            for (name, digest) in install.files {
                files.push(
                    json!({"type": "file", "name": format!("{folder}/{name}"), "hashes": hashes(digest)}),
                );
            }
        }
        let original = self.works.original(run);
        let mut properties = vec![property("event", run.index), property("signer", original.signer)];
        if original.index != run.index {
            properties.push(property("reuses-event", original.index));
        }
        for parameter in &run.spec().parameters {
            properties.push(property(&format!("parameter:{}", parameter.key), &parameter.value));
        }
        if let Some(commit) = &run.started.environment.git_commit {
            properties.push(property("git-commit", commit));
        }
        for Reproduction { index, signer, replayed, .. } in self.works.replays(run) {
            let how = if replayed.sealed == Some(true) { "sealed" } else { "not known to be sealed" };
            properties.push(property(
                "replay",
                format!("{}, {how}, by {signer} in event {index}", replayed.verdict),
            ));
        }
        json!({
            "type": sort_of_product(step),
            "bom-ref": reference_of(step),
            "name": run.name,
            "version": run.run,
            "components": files,
            "properties": properties,
        })
    }

    /// Adds what a run took from outside the ledger's stages, and returns the references of those components.
    fn add_sources(&self, step: &Step, parts: &mut BillParts) -> Result<BTreeSet<String>> {
        let started = &step.run.started;
        let mut sources = Vec::new();
        for input in &started.inputs {
            for (path, digest) in self.lineage.descent(step, input).sources {
                let sort = sort_of_source(&path, step);
                let reference = format!("source:{path}@{digest}");
                sources.push(
                    json!({"type": sort, "bom-ref": reference, "name": path, "hashes": hashes(digest)}),
                );
            }
        }
        if let Some(image) = &started.image {
            let reference = format!("image:{}", image.id.0);
            sources.push(json!({"type": "container", "bom-ref": reference, "name": image.reference, "hashes": hashes(image.id.0)}));
        }
        if let Some(lock) = stage::recorded_lock(&started.environment, self.objects)? {
            sources.extend(lock.packages.iter().map(package));
        }

        let mut references = BTreeSet::new();
        for source in sources {
            let reference = source["bom-ref"].as_str().expect("each source has one").to_owned();
            references.insert(reference.clone());
            parts.components.insert(reference, source);
        }
        Ok(references)
    }
}

/// Returns the component type of what a run has made. Only `data` counts among a model's datasets.
fn sort_of_product(step: &Step) -> &'static str {
    if step.run.image().is_some() {
        return "container";
    }
    match step.run.spec().kind.as_str() {
        "engine" | "install" => "machine-learning-model",
        _ => "data",
    }
}

/// Returns the component type of a file that `reader` took from outside the stages.
fn sort_of_source(path: &str, reader: &Step) -> &'static str {
    let path = path.to_lowercase();
    let has_ending = |endings: &[&str]| endings.iter().any(|ending| path.ends_with(ending));
    if has_ending(&MODEL_ENDINGS) {
        "machine-learning-model"
    } else if has_ending(&CODE_ENDINGS) || sort_of_product(reader) != "data" {
        "file"
    } else {
        "data"
    }
}

fn reference_of(step: &Step) -> String {
    format!("run:{}@{}", step.run.name, step.run.index)
}

fn hashes(digest: Digest) -> Value {
    json!([{"alg": "SHA-256", "content": digest}])
}

fn property(name: &str, value: impl ToString) -> Value {
    json!({"name": format!("stagelog:{name}"), "value": value.to_string()})
}

fn package(package: &LockedPackage) -> Value {
    let LockedPackage { name, version, origin, files, .. } = package;
    let mut reference = format!("package:{name}@{version}");
    let mut component = json!({"type": "library", "name": name, "version": version});
    if let Some(files) = files {
        // Two builds of one version are two components.
        reference += &format!("@{files:.12}");
        component["properties"] = json!([property("installed-files", files)]);
    }
    // A package from a folder or a repository may have the name of another in the index.
    let sort = match origin.kind {
        OriginKind::Conda => Some("conda"),
        OriginKind::Index => Some("pypi"),
        _ => None,
    };
    if let Some(sort) = sort {
        let name = if sort == "pypi" { name.to_lowercase().replace('_', "-") } else { name.clone() };
        component["purl"] =
            json!(format!("pkg:{sort}/{name}@{}", version.replace('+', "%2B").replace('!', "%21")));
    }
    component["bom-ref"] = json!(reference);
    component
}

/// Lists the data behind a model, and the metrics that its run has signed.
fn model_card(model: &Step, parts: &BillParts) -> Value {
    let data = parts.components.iter().filter(|(_, component)| component["type"] == "data");
    let datasets: Vec<_> = data.map(|(reference, _)| json!({"ref": reference})).collect();
    let mut metrics = Vec::new();
    for (name, value) in &model.run.finished.metrics {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        metrics.push(json!({"type": name, "value": text}));
    }
    json!({"modelParameters": {"datasets": datasets}, "quantitativeAnalysis": {"performanceMetrics": metrics}})
}
