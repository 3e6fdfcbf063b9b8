//! Reads the key `matrix`, and lists the points of a sweep: one for each combination of its axes' values.

use std::{collections::BTreeSet, ops::Range};

use ledger_schema::StagePath;
use toml::de::DeValue;

use super::{
    ExperimentError,
    expand::PipelineReading,
    file_text::{FileText, TomlValue},
    placeholders,
};
use crate::{
    base::error::{Error, Result},
    formats::values::{self, NestedValue},
};

/// A sweep may have this many points.
pub const MOST_POINTS: usize = 1000;

#[derive(Clone, Default)]
pub struct SweepPoint {
    /// What follows the `@` in the name of its stage.
    pub label: String,
    /// The value on each axis.
    pub values: Vec<(String, NestedValue)>,
}

/// An axis of some sweep in a pipeline, which `--set` may name.
pub struct SweepAxis {
    pub name: String,
    /// The file and the key that list its values, if the pipeline file does not.
    pub source: Option<(StagePath, String)>,
}

impl FileText<'_> {
    /// Reads a table of axes, or the name of a sweep whose points this one follows.
    pub(super) fn points(
        &self,
        matrix: TomlValue<'_>,
        reading: &mut PipelineReading<'_>,
    ) -> Result<Vec<SweepPoint>> {
        let span = matrix.span();
        let table = match matrix.into_inner() {
            DeValue::Table(table) if !table.is_empty() => table,
            DeValue::String(name) => {
                let Some(points) = reading.sweeps.get(name.as_ref()) else {
                    let known = reading.sweeps.keys().cloned().collect();
                    return Err(self
                        .error_at(&span, ExperimentError::UnknownSweep { name: name.into_owned(), known }));
                };
                return Ok(points.clone());
            }
            _ => return Err(self.error_at(&span, ExperimentError::NoAxes)),
        };
        let mut axes: Vec<_> = table.into_iter().collect();
        axes.sort_by_key(|(name, _)| name.span().start);

        let mut points = vec![SweepPoint::default()];
        for (name, listed) in axes {
            let name_span = name.span();
            let name = name.into_inner().into_owned();
            let values =
                self.axis_values(&name, listed, reading).map_err(|error| self.error_at(&name_span, error))?;
            if points.len().saturating_mul(values.len()) > MOST_POINTS {
                return Err(self.error_at(&span, ExperimentError::TooManyPoints));
            }
            points = points
                .iter()
                .flat_map(|point| values.iter().map(|value| point.extended(&name, value)))
                .collect();
        }
        self.check_labels(&points, &span)?;
        Ok(points)
    }

    /// Returns each value of an axis, with its part of a point's label.
    fn axis_values(
        &self,
        name: &str,
        listed: TomlValue<'_>,
        reading: &mut PipelineReading<'_>,
    ) -> Result<Vec<(String, NestedValue)>> {
        let bad_axis = || Error::from(ExperimentError::BadAxis { name: name.to_owned() });
        if !placeholders::is_name(name) {
            return Err(bad_axis());
        }
        let mut axis = SweepAxis { name: name.to_owned(), source: None };
        let mut listed = values::of_toml(listed.get_ref())?;
        if let NestedValue::Text(source) = &listed {
            let (file, key) = source.rsplit_once(':').ok_or_else(bad_axis)?;
            let file = reading.project.name(&self.folder()?, file)?;
            let key = key.to_owned();
            let table = reading.files.table(&file)?;
            listed = table.require(&key).map_err(|error| Error::from(error).at(&file))?.clone();
            axis.source = Some((file, key));
        }
        reading.axes.push(axis);
        match reading.tried.axes.get(name) {
            // An axis whose values have names is tried by those.
            Some(tried) => listed = chosen(&listed, tried),
            None if listed.is_scalar() => return Err(bad_axis()),
            None => {}
        }

        let labelled: Vec<_> = match listed {
            NestedValue::Table(named) => named,
            NestedValue::List(items) => {
                let label =
                    |position, item: &NestedValue| item.word().unwrap_or_else(|| format!("{name}{position}"));
                items.into_iter().enumerate().map(|(position, item)| (label(position, &item), item)).collect()
            }
            _ => Vec::new(),
        };
        if labelled.is_empty() { Err(bad_axis()) } else { Ok(labelled) }
    }

    fn check_labels(&self, points: &[SweepPoint], span: &Range<usize>) -> Result<()> {
        let mut labels = BTreeSet::new();
        match points.iter().find(|point| !labels.insert(&point.label)) {
            Some(point) => {
                Err(self.error_at(span, ExperimentError::RepeatedPoint { label: point.label.clone() }))
            }
            None => Ok(()),
        }
    }
}

/// Returns the values that an axis has under `--set`: those that were typed, or the `listed` ones that have these
/// names.
fn chosen(listed: &NestedValue, tried: &NestedValue) -> NestedValue {
    let items = match tried {
        NestedValue::List(items) => items.clone(),
        one => vec![one.clone()],
    };
    let NestedValue::Table(named) = listed else { return NestedValue::List(items) };
    let is_chosen = |name: &String| items.iter().any(|item| item.word().as_ref() == Some(name));
    NestedValue::Table(named.iter().filter(|(name, _)| is_chosen(name)).cloned().collect())
}

impl SweepPoint {
    fn extended(&self, axis: &str, (label, value): &(String, NestedValue)) -> Self {
        let mut point = self.clone();
        if !point.values.is_empty() {
            point.label.push('-');
        }
        point.label += label;
        point.values.push((axis.to_owned(), value.clone()));
        point
    }
}
