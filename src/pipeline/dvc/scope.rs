//! Finds what a `${…}` of DVC's means: a value of a parameter file, of `vars`, or of a point of `foreach` or `matrix`.

use ledger_schema::StagePath;

use super::{DvcImportError, entries, field, items, template, text_of, toml_key, toml_string};
use crate::{
    base::{error::Result, project::Project},
    formats::values::{NestedValue, ValueFormat},
    pipeline::{
        ExperimentError,
        parameters::{self, DEFAULT_PARAMETER_FILE},
        sweep::MOST_POINTS,
    },
    stage::values::parameter_table,
};

#[derive(Clone)]
pub struct DvcScope<'a> {
    pub project: &'a Project,
    /// The folder of the `dvc.yaml`.
    pub folder: StagePath,
    /// The files under the top-level key `metrics`.
    pub shared_metrics: Vec<StagePath>,
    /// Each table of values, with its file unless it stands in the `dvc.yaml` itself.
    tables: Vec<(Option<StagePath>, NestedValue)>,
}

impl<'a> DvcScope<'a> {
    pub fn of_file(top: &NestedValue, folder: &StagePath, project: &'a Project) -> Result<Self> {
        let mut scope =
            Self { project, folder: folder.clone(), shared_metrics: Vec::new(), tables: Vec::new() };
        if project.locate(&folder.join(DEFAULT_PARAMETER_FILE)?).exists() {
            scope.add_file(DEFAULT_PARAMETER_FILE, folder)?;
        }
        scope.add_vars(top, folder)?;
        for path in items(field(top, "metrics")) {
            let path = template::written_out(&text_of(path, "metrics")?, &scope, &DvcPoint::default())?;
            scope.shared_metrics.push(project.name(folder, &path)?);
        }
        Ok(scope)
    }

    /// Adds the `vars` of a file or of a stage. Their paths start at `folder`.
    pub fn add_vars(&mut self, owner: &NestedValue, folder: &StagePath) -> Result<()> {
        for item in items(field(owner, "vars")) {
            match item {
                NestedValue::Table(_) => self.tables.push((None, item.clone())),
                named => self.add_file(&text_of(named, "vars")?, folder)?,
            }
        }
        Ok(())
    }

    /// Adds `FILE`, or `FILE:KEY,KEY`.
    fn add_file(&mut self, named: &str, folder: &StagePath) -> Result<()> {
        let (file, keys) = named.split_once(':').unwrap_or((named, ""));
        let file = self.project.name(folder, file)?;
        let mut table = parameter_table(&parameters::load(&file, self.project)?)?;
        if let NestedValue::Table(entries) = &mut table {
            entries.retain(|(key, _)| keys.is_empty() || keys.split(',').any(|wanted| wanted.trim() == key));
        }
        self.tables.push((Some(file), table));
        Ok(())
    }

    /// Returns the value at a dotted key, and its file.
    pub fn find(&self, key: &str) -> Result<(Option<&StagePath>, &NestedValue)> {
        for (file, table) in &self.tables {
            if let Some((_, value)) = table.locate(key) {
                return Ok((file.as_ref(), value));
            }
        }
        let known = self.tables.iter().flat_map(|(_, table)| table.leaves("")).map(|(key, _)| key).collect();
        Err(DvcImportError::Undefined { name: key.to_owned(), known }.into())
    }

    /// Returns `value` with every `${…}` in it replaced.
    fn resolved(&self, value: &NestedValue) -> Result<NestedValue> {
        Ok(match value {
            NestedValue::Text(text) => match template::only_reference(text) {
                Some(key) => self.find(&key)?.1.clone(),
                None => NestedValue::Text(template::written_out(text, self, &DvcPoint::default())?),
            },
            NestedValue::List(items) => {
                NestedValue::List(items.iter().map(|item| self.resolved(item)).collect::<Result<_>>()?)
            }
            NestedValue::Table(entries) => {
                let mut resolved = Vec::new();
                for (key, value) in entries {
                    resolved.push((key.clone(), self.resolved(value)?));
                }
                NestedValue::Table(resolved)
            }
            other => other.clone(),
        })
    }

    /// Returns the values of an axis, and the axis as an entry of our `matrix`. A list in a file stays there.
    fn axis(&self, name: &str, listed: &NestedValue) -> Result<(NestedValue, String)> {
        let values = self.resolved(listed)?;
        let mut spelled = values.spelled(ValueFormat::Toml);
        if let Some(key) = listed.word().and_then(|text| template::only_reference(&text))
            && let (Some(file), _) = self.find(&key)?
        {
            spelled = toml_string(&format!("{file}:{key}"));
        }
        Ok((values, format!("{} = {spelled}", toml_key(name))))
    }
}

#[derive(Clone, Default)]
pub struct DvcPoint {
    /// What follows the `@` in the name of its stage, which DVC calls `key`. A plain stage has none.
    pub label: Option<String>,
    /// The value on each of our axes.
    pub values: Vec<(String, NestedValue)>,
    /// Under `matrix`, DVC's `item` is a table of the axes. Under `foreach`, it is the only axis.
    is_of_matrix: bool,
}

impl DvcPoint {
    /// Returns our name for what DVC calls `key`, with its value, if that belongs to the point.
    pub fn find(&self, key: &str) -> Option<(String, NestedValue)> {
        let label = self.label.as_ref()?;
        if key == "key" {
            return Some(("@".to_owned(), NestedValue::Text(label.clone())));
        }
        let values = NestedValue::Table(self.values.clone());
        if self.is_of_matrix && key == "item" {
            return Some((String::new(), values));
        }
        let name = if self.is_of_matrix { key.strip_prefix("item.")? } else { key };
        Some((name.to_owned(), values.locate(name)?.1.clone()))
    }
}

/// The stages that one entry of a `dvc.yaml` makes.
pub struct DvcPoints {
    /// The value of our key `matrix`. A plain stage has none, and has one point.
    pub matrix: Option<String>,
    pub points: Vec<DvcPoint>,
}

impl DvcPoints {
    pub fn of(definition: &NestedValue, scope: &DvcScope<'_>) -> Result<Self> {
        if let Some(listed) = field(definition, "foreach") {
            return Self::of_foreach(listed, scope);
        }
        match field(definition, "matrix") {
            Some(axes) => Self::of_matrix(axes, scope),
            None => Ok(Self { matrix: None, points: vec![DvcPoint::default()] }),
        }
    }

    fn of_foreach(listed: &NestedValue, scope: &DvcScope<'_>) -> Result<Self> {
        let (values, axis) = scope.axis("item", listed)?;
        let labelled = match values {
            NestedValue::Table(named) => named,
            NestedValue::List(items) => {
                let label =
                    |position: usize, item: &NestedValue| item.word().unwrap_or_else(|| position.to_string());
                items.into_iter().enumerate().map(|(position, item)| (label(position, &item), item)).collect()
            }
            _ => return Err(DvcImportError::Malformed { key: "foreach" }.into()),
        };
        if labelled.len() > MOST_POINTS {
            return Err(ExperimentError::TooManyPoints.into());
        }
        let mut points = Vec::new();
        for (label, item) in labelled {
            points.push(DvcPoint {
                label: Some(label),
                values: vec![("item".to_owned(), item)],
                is_of_matrix: false,
            });
        }
        Ok(Self { matrix: Some(format!("{{ {axis} }}")), points })
    }

    fn of_matrix(matrix: &NestedValue, scope: &DvcScope<'_>) -> Result<Self> {
        let mut axes = Vec::new();
        let mut points = vec![DvcPoint { is_of_matrix: true, ..DvcPoint::default() }];
        for (name, listed) in entries(Some(matrix)) {
            let (NestedValue::List(values), axis) = scope.axis(name, listed)? else {
                return Err(DvcImportError::Malformed { key: "matrix" }.into());
            };
            if points.len().saturating_mul(values.len()) > MOST_POINTS {
                return Err(ExperimentError::TooManyPoints.into());
            }
            axes.push(axis);
            let mut longer = Vec::new();
            for point in &points {
                for (position, value) in values.iter().enumerate() {
                    let part = value.word().unwrap_or_else(|| format!("{name}{position}"));
                    let mut point = point.clone();
                    point.label =
                        Some(point.label.map_or_else(|| part.clone(), |label| format!("{label}-{part}")));
                    point.values.push((name.clone(), value.clone()));
                    longer.push(point);
                }
            }
            points = longer;
        }
        Ok(Self { matrix: Some(format!("{{ {} }}", axes.join(", "))), points })
    }
}
