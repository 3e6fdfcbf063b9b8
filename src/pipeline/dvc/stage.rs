//! Converts the keys of one stage of a `dvc.yaml`, and spells the result as TOML.

use std::collections::BTreeMap;

use ledger_schema::StagePath;

use super::{
    DvcImportError, command, entries, field, items,
    scope::{DvcPoint, DvcScope},
    template::{self, DvcBinding, DvcTranslator},
    text_of, toml_key, toml_string,
};
use crate::{
    base::{error::Result, text},
    formats::values::{self, NestedValue},
    pipeline::parameters::DEFAULT_PARAMETER_FILE,
};

const CARRIED_KEYS: [&str; 12] = [
    "cmd",
    "wdir",
    "deps",
    "params",
    "outs",
    "metrics",
    "plots",
    "frozen",
    "vars",
    "matrix",
    "desc",
    "always_changed",
];
const METRICS_EXTENSIONS: [&str; 7] = ["json", "yaml", "yml", "toml", "csv", "tsv", "jsonl"];

/// A stage with our keys. Its texts have placeholders and escapes.
#[derive(Default, PartialEq)]
pub struct ConvertedStage {
    description: String,
    workdir: Option<String>,
    script: String,
    /// The keys of each file. No keys stand for all.
    params: BTreeMap<String, Vec<String>>,
    inputs: Vec<String>,
    /// Each output, and whether it persists.
    outputs: Vec<(String, bool)>,
    metrics: Vec<String>,
    is_frozen: bool,
    is_always_changed: bool,
    /// What was not carried.
    pub notes: Vec<String>,
}

fn is_on(table: &NestedValue, key: &str) -> bool {
    matches!(field(table, key), Some(NestedValue::Bool(true)))
}

impl ConvertedStage {
    pub fn of(
        body: &NestedValue,
        outer: &DvcScope<'_>,
        point: &DvcPoint,
        binding: DvcBinding,
    ) -> Result<Self> {
        let wdir = field(body, "wdir")
            .map(|wdir| text_of(wdir, "wdir"))
            .transpose()?
            .unwrap_or_else(|| ".".to_owned());
        let folder = outer.project.name(&outer.folder, &template::written_out(&wdir, outer, point)?)?;
        let mut scope = outer.clone();
        scope.add_vars(body, &folder)?;

        // The folder and the parameter files are needed before any file is read, so only axes can choose them.
        let early_binding =
            if binding == DvcBinding::AxesAndFiles { DvcBinding::Axes } else { DvcBinding::Nothing };
        let mut translator = DvcTranslator::new(&scope, point, early_binding);
        let mut stage = Self::default();
        let workdir = outer.folder.join(&translator.text(&wdir)?)?;
        if workdir != StagePath::project() {
            stage.workdir = Some(workdir.to_string());
        }
        stage.add_params(body, &mut translator)?;

        translator.binding = binding;
        stage.add_commands(body, &mut translator)?;
        stage.add_inputs(body, &mut translator)?;
        for key in ["outs", "metrics", "plots"] {
            for output in items(field(body, key)) {
                stage.add_output(key, output, &mut translator)?;
            }
        }
        for path in scope.shared_metrics.iter().filter_map(|path| folder.path_to(path)) {
            if has_metrics_format(path) && stage.outputs.iter().any(|(output, _)| holds(output, path)) {
                stage.metrics.push(path.to_owned());
            }
        }
        for (file, keys) in translator.keys {
            stage.add_keys(spelled_from(&folder, &file), keys);
        }
        stage.notes.extend(translator.notes);
        stage.add_switches(body);
        Ok(stage)
    }

    fn add_params(&mut self, body: &NestedValue, translator: &mut DvcTranslator<'_>) -> Result<()> {
        for item in items(field(body, "params")) {
            if let Some(key) = item.word() {
                self.add_keys(DEFAULT_PARAMETER_FILE.to_owned(), vec![translator.text(&key)?]);
            }
            for (file, listed) in entries(Some(item)) {
                let file = translator.text(file)?;
                if values::extension(&file) == "py" {
                    self.notes.push(format!(
                        "the keys of {file}, which is a program; it depends on the whole file"
                    ));
                    self.inputs.push(file);
                    continue;
                }
                let mut keys = Vec::new();
                for key in items(Some(listed)).iter().filter(|key| !matches!(key, NestedValue::Null)) {
                    keys.push(translator.text(&text_of(key, "params")?)?);
                }
                self.add_keys(file, keys);
            }
        }
        Ok(())
    }

    fn add_keys(&mut self, file: String, keys: Vec<String>) {
        let is_whole = keys.is_empty() || self.params.get(&file).is_some_and(Vec::is_empty);
        let known = self.params.entry(file).or_default();
        if is_whole {
            known.clear();
            return;
        }
        for key in keys {
            if !known.iter().any(|outer| key == *outer || key.starts_with(&format!("{outer}."))) {
                known.push(key);
            }
        }
    }

    fn add_commands(&mut self, body: &NestedValue, translator: &mut DvcTranslator<'_>) -> Result<()> {
        let mut commands = Vec::new();
        match field(body, "cmd") {
            Some(NestedValue::List(listed)) => {
                for command in listed {
                    commands.push(translator.command(text_of(command, "cmd")?.trim())?);
                }
            }
            Some(one) => {
                for line in text_of(one, "cmd")?.lines().filter(|line| !line.trim().is_empty()) {
                    commands.push(translator.command(line.trim())?);
                }
            }
            None => return Err(DvcImportError::Malformed { key: "cmd" }.into()),
        }
        self.script = command::script(&commands);
        for variable in
            ["DVC_ROOT", "DVC_STAGE"].into_iter().filter(|variable| self.script.contains(variable))
        {
            self.notes.push(format!("the variable {variable}, which only DVC sets"));
        }
        Ok(())
    }

    fn add_inputs(&mut self, body: &NestedValue, translator: &mut DvcTranslator<'_>) -> Result<()> {
        for dependency in items(field(body, "deps")) {
            let path = translator.text(&text_of(dependency, "deps")?)?;
            if path.contains("://") {
                self.notes.push(format!("the remote input {path}; a stage of the kind `fetch` can pin it"));
            } else {
                self.inputs.push(path);
            }
        }
        Ok(())
    }

    /// Adds one entry of `outs`, `metrics` or `plots`: a path, or a table of a path with its options.
    fn add_output(
        &mut self,
        key: &'static str,
        output: &NestedValue,
        translator: &mut DvcTranslator<'_>,
    ) -> Result<()> {
        let (path, options) = match entries(Some(output)) {
            [(path, options)] => (path.clone(), options),
            _ => (text_of(output, key)?, &NestedValue::Null),
        };
        let path = translator.text(&path)?;
        if path.contains("://") {
            self.notes.push(format!("the remote output {path}"));
            return Ok(());
        }
        let mut lost: Vec<_> = entries(Some(options)).iter().map(|(option, _)| option.as_str()).collect();
        lost.retain(|option| !["persist", "cache"].contains(option));
        if !lost.is_empty() {
            self.notes.push(format!("the options of {path}: {}", text::some_of(&lost, 10)));
        }

        let persists = is_on(options, "persist");
        if key == "metrics" && has_metrics_format(&path) {
            self.metrics.push(path.clone());
            if !persists {
                return Ok(());
            }
        } else if key != "outs" {
            self.notes.push(format!(
                "{path} is a plain output; the report draws the curves of files under `metrics`"
            ));
        }
        self.outputs.push((path, persists));
        Ok(())
    }

    fn add_switches(&mut self, body: &NestedValue) {
        self.description = field(body, "desc").and_then(NestedValue::word).unwrap_or_default();
        self.is_frozen = is_on(body, "frozen");
        let has_no_files = ["deps", "params", "outs", "metrics", "plots"]
            .iter()
            .all(|key| items(field(body, key)).is_empty());
        self.is_always_changed = is_on(body, "always_changed") || has_no_files;
        if self.is_always_changed {
            self.notes.push("DVC runs it every time; here that takes `stagelog run --force`".to_owned());
        }
        for (key, _) in entries(Some(body)).iter().filter(|(key, _)| !CARRIED_KEYS.contains(&key.as_str())) {
            self.notes.push(format!("the key `{key}`"));
        }
    }

    /// Spells the stage as a table of a pipeline file.
    pub fn table(&self, name: &str, matrix: Option<&str>) -> String {
        // Only a stage with parameters or a matrix has placeholders, and so escapes.
        let has_placeholders = matrix.is_some() || !self.params.is_empty();
        let string = |text: &String| {
            toml_string(&if has_placeholders { text.clone() } else { template::unescaped(text) })
        };
        let list = |texts: &[String]| format!("[{}]", Vec::from_iter(texts.iter().map(string)).join(", "));

        let mut lines: Vec<_> =
            self.description.lines().map(|line| format!("# {}", text::one_line(line))).collect();
        lines.push(format!("[stage.{}]", toml_key(name)));
        lines.extend(matrix.map(|matrix| format!("matrix = {matrix}")));
        lines.extend(self.workdir.as_ref().map(|workdir| format!("workdir = {}", string(workdir))));
        lines.push(format!("run = {}", string(&self.script)));
        if command::needs_bash(&self.script) {
            lines.push("shell = \"bash\"".to_owned());
        }
        if !self.params.is_empty() {
            let files: Vec<_> =
                self.params.iter().map(|(file, keys)| format!("{} = {}", string(file), list(keys))).collect();
            lines.push(format!("params = {{ {} }}", files.join(", ")));
        }
        if !self.inputs.is_empty() {
            lines.push(format!("in = {}", list(&self.inputs)));
        }
        let mut outputs = Vec::new();
        for (path, persists) in &self.outputs {
            outputs.push(if *persists {
                format!("{{ path = {}, persist = true }}", string(path))
            } else {
                string(path)
            });
        }
        if !outputs.is_empty() {
            lines.push(format!("out = [{}]", outputs.join(", ")));
        }
        if !self.metrics.is_empty() {
            lines.push(format!("metrics = {}", list(&self.metrics)));
        }
        lines.extend(self.is_frozen.then(|| "frozen = true".to_owned()));
        lines.extend(self.is_always_changed.then(|| "cache = false".to_owned()));
        format!("\n{}\n", lines.join("\n"))
    }
}

fn has_metrics_format(path: &str) -> bool {
    METRICS_EXTENSIONS.contains(&values::extension(path).as_str())
}

fn holds(output: &str, path: &str) -> bool {
    std::path::Path::new(path).starts_with(output)
}

/// Spells a path of the project as a stage in `folder` would.
fn spelled_from(folder: &StagePath, path: &StagePath) -> String {
    if path.as_str().starts_with('/') {
        return path.to_string();
    }
    if *folder == StagePath::project() {
        return path.to_string();
    }
    match folder.path_to(path) {
        Some(below) => below.to_owned(),
        None => "../".repeat(folder.as_str().split('/').count()) + path.as_str(),
    }
}
