//! Writes a pipeline file from a `dvc.yaml`.
//!
//! Invariant: nothing is dropped in silence. What the new file does not do as DVC would is named to the user.

mod command;
mod scope;
mod stage;
mod template;

use std::path::Path;

use ledger_schema::StagePath;

use self::{
    scope::{DvcPoints, DvcScope},
    stage::ConvertedStage,
    template::DvcBinding,
};
use super::{FILE_NAME, Pipeline};
use crate::{
    base::{
        error::{Error, ErrorKind, Fact, Result},
        names::POINT_MARK,
        os::files,
        project::{Project, working_folder},
    },
    formats::values::{NestedValue, ValueFormat},
};

const HEAD: &str = "\
# A stage that has done the same work before gets those outputs back, and does not run again.
cache = true

# As under DVC, a command starts without its output folders.
clear_folders = true
";

#[derive(Debug, thiserror::Error)]
pub enum DvcImportError {
    #[error("there is a {FILE_NAME} already")]
    AlreadyThere,
    #[error("it has no stages")]
    NoStages,
    #[error("${{{name}}} is defined nowhere")]
    Undefined { name: String, known: Vec<String> },
    #[error("${{{name}}} is a list or a table, and so cannot stand there")]
    NoWord { name: String },
    #[error("`{key}` is missing, or is not written as DVC needs it")]
    Malformed { key: &'static str },
}

impl Fact for DvcImportError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A pipeline file that is ready to be written.
pub struct DvcImport {
    text: String,
    /// What DVC does, and this file does not.
    pub not_carried: Vec<String>,
}

impl DvcImport {
    /// Converts `dvc_file` for a pipeline in the working folder. It writes nothing.
    pub fn of(dvc_file: &Path) -> Result<Self> {
        if files::occupied(Path::new(FILE_NAME)) {
            return Err(DvcImportError::AlreadyThere.into());
        }
        let project = Project::at(working_folder()?)?;
        let text = files::read_text(dvc_file).map_err(Error::into_bad_input)?;
        let folder = project.name_of(dvc_file)?.join("..")?;
        Self::convert(&text, &folder, &project).map_err(|error| error.at(dvc_file.display()))
    }

    pub fn save(&self) -> Result<()> {
        files::save(Path::new(FILE_NAME), self.text.as_bytes())
    }

    fn convert(text: &str, folder: &StagePath, project: &Project) -> Result<Self> {
        let top = NestedValue::parse_table(text, ValueFormat::Yaml)?;
        let stages = entries(field(&top, "stages"));
        if stages.is_empty() {
            return Err(DvcImportError::NoStages.into());
        }
        let scope = DvcScope::of_file(&top, folder, project)?;
        let mut import = Self { text: HEAD.to_owned(), not_carried: Vec::new() };
        for (name, definition) in stages {
            import
                .add_stage(name, definition, &scope)
                .map_err(|error| error.at(format_args!("stage {name}")))?;
        }
        import.note_the_rest(&top, &scope);
        Ok(import)
    }

    /// Adds a stage in the first of three forms that loads. The forms are a sweep, a stage for each point, and the
    /// same with all values written out.
    fn add_stage(&mut self, name: &str, definition: &NestedValue, scope: &DvcScope<'_>) -> Result<()> {
        let sweep = DvcPoints::of(definition, scope)?;
        let body = field(definition, "do").unwrap_or(definition);
        let convert = |binding| -> Result<Vec<ConvertedStage>> {
            sweep.points.iter().map(|point| ConvertedStage::of(body, scope, point, binding)).collect()
        };

        let mut forms = Vec::new();
        if let Some(matrix) = &sweep.matrix {
            let stages = convert(DvcBinding::AxesAndFiles)?;
            if let Some(first) = stages.first()
                && stages.iter().all(|stage| stage == first)
            {
                forms.push((first.table(name, Some(matrix)), first.notes.clone()));
            }
        }
        for binding in [DvcBinding::Files, DvcBinding::Nothing] {
            let mut text = String::new();
            let mut notes = Vec::new();
            for (point, stage) in sweep.points.iter().zip(convert(binding)?) {
                let own_name = point.label.as_ref().map(|label| format!("{name}{POINT_MARK}{label}"));
                text += &stage.table(own_name.as_deref().unwrap_or(name), None);
                notes.extend(stage.notes);
            }
            if sweep.matrix.is_some() {
                notes.push("its points are written out as stages, and do not follow their list".to_owned());
            }
            forms.push((text, notes));
        }

        let loads = |(text, _): &(String, _)| load(&format!("{}{text}", self.text), scope.project).is_ok();
        let (text, notes) = forms.swap_remove(forms.iter().position(loads).unwrap_or(0));
        self.text += &text;
        for note in notes {
            let note = format!("stage {name}: {note}");
            if !self.not_carried.contains(&note) {
                self.not_carried.push(note);
            }
        }
        Ok(())
    }

    /// Names what lies outside the stages.
    fn note_the_rest(&mut self, top: &NestedValue, scope: &DvcScope<'_>) {
        for (key, _) in entries(Some(top)) {
            if !["stages", "vars", "metrics"].contains(&key.as_str()) {
                self.not_carried.push(format!("the top-level key `{key}`"));
            }
        }
        let beside = |name: &str| scope.project.locate(&scope.folder).join(name);
        let ignored = files::read_text(&beside(".dvcignore")).unwrap_or_default();
        if ignored.lines().any(|line| !line.trim().is_empty() && !line.starts_with('#')) {
            self.not_carried.push("the patterns in .dvcignore; list them under `exclude`".to_owned());
        }
        if beside("dvc.lock").exists() {
            self.not_carried
                .push("the past runs in dvc.lock, which nobody has signed; each stage runs once".to_owned());
        }
        match load(&self.text, scope.project) {
            Ok(pipeline) => {
                for path in &scope.shared_metrics {
                    if !pipeline.steps.iter().any(|step| step.job.spec.metrics.contains(path)) {
                        self.not_carried
                            .push(format!("the metrics in {path}; list them in the stage that writes them"));
                    }
                }
            }
            Err(error) => self.not_carried.push(format!("the new file does not load yet: {error}")),
        }
    }
}

fn load(text: &str, project: &Project) -> Result<Pipeline> {
    Pipeline::parse(FILE_NAME.parse()?, text, project)
}

/// Returns the value of a key that is there and is not null.
fn field<'a>(table: &'a NestedValue, key: &str) -> Option<&'a NestedValue> {
    let (_, value) = entries(Some(table)).iter().find(|(own, _)| own == key)?;
    if matches!(value, NestedValue::Null) { None } else { Some(value) }
}

fn entries(table: Option<&NestedValue>) -> &[(String, NestedValue)] {
    match table {
        Some(NestedValue::Table(entries)) => entries,
        _ => &[],
    }
}

/// Returns the items of a list. Any other value stands for a list of itself.
fn items(list: Option<&NestedValue>) -> &[NestedValue] {
    match list {
        Some(NestedValue::List(items)) => items,
        Some(one) => std::slice::from_ref(one),
        None => &[],
    }
}

fn text_of(value: &NestedValue, key: &'static str) -> Result<String> {
    Ok(value.word().ok_or(DvcImportError::Malformed { key })?)
}

/// Spells a string for TOML, in the form that needs the fewest escapes.
fn toml_string(text: &str) -> String {
    let is_printable = |c: char| !c.is_control() || c == '\n';
    if text.chars().all(is_printable) && !text.contains("'''") {
        if text.contains('\n') {
            return format!("'''\n{text}\n'''");
        }
        if text.contains(['"', '\\']) && !text.contains('\'') {
            return format!("'{text}'");
        }
    }
    NestedValue::Text(text.to_owned()).spelled(ValueFormat::Toml)
}

fn toml_key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    if is_bare { name.to_owned() } else { NestedValue::Text(name.to_owned()).spelled(ValueFormat::Toml) }
}
