//! Recognises result files by their content, and reads them.

mod criterion;
mod custom;
mod google;
mod harnesses;
mod nvidia;
mod row;
mod vllm;

use std::collections::BTreeSet;

use serde_json::Value;

pub(super) use self::criterion::{CHANGE, CRITERION_FILES};
use self::row::Row;
use super::{measurement::Measurement, python, settings::Reading};
use crate::{
    base::error::{Error, Result},
    formats::loaded_file::LoadedFile,
};

/// The format of the repeat check.
pub(super) const ROWS: &str = "rows";
const CRITERION: &str = "criterion";

type Reader = fn(&[Row<'_>]) -> Result<Vec<Measurement>>;

/// Each has its name, the field that holds its rows if one does, a field of a row that shows it, and its reader.
const JSON_FORMATS: [(&str, Option<&str>, Option<&str>, Reader); 7] = [
    (ROWS, Some("rows"), None, vllm::repeat_rows),
    ("google-benchmark", Some("benchmarks"), Some("time_unit"), google::read),
    ("pytest-benchmark", Some("benchmarks"), Some("stats"), harnesses::pytest),
    ("hyperfine", Some("results"), Some("command"), harnesses::hyperfine),
    ("vllm-attention", None, Some("config.batch_spec"), vllm::attention),
    ("vllm-serving", None, Some("output_throughput"), vllm::serving),
    ("trtexec", None, Some("latencyMs"), nvidia::trtexec),
];

/// One run's measurements, sorted by key and metric, each once.
pub struct Side {
    pub format: &'static str,
    pub measurements: Vec<Measurement>,
}

pub fn read(files: &[LoadedFile], reading: &Reading) -> Result<Side> {
    let (mut formats, mut measurements, mut criterion) =
        (Vec::new(), Vec::new(), criterion::Benchmarks::default());
    for file in files {
        let json = parse(file)?;
        let (format, found) = match (&reading.value_field, &json) {
            (Some(field), _) => ("custom", custom::read(file, json.as_ref(), field, reading)?),
            (None, Some(json)) if json.get(ROWS).is_none() && criterion.take(&file.path, json)? => {
                (CRITERION, Vec::new())
            }
            (None, Some(json)) => read_json(file, json)?,
            (None, None) => ("perf_analyzer", nvidia::perf_analyzer(file)?.ok_or_else(|| unknown(file))?),
        };
        if found.is_empty() && format != CRITERION {
            return Err(no_rows(file));
        }
        if let Some((other, earlier)) = formats.first().filter(|(other, _)| *other != format) {
            return Err(Error::bad_input(format!(
                "{} is from {format}, but {earlier} is from {other}",
                file.path
            ))
            .old_hint("compare results of one tool"));
        }
        formats.push((format, &file.path));
        measurements.extend(found);
    }
    measurements.extend(criterion.finish()?);
    if reading.value_field.is_some() {
        measurements = custom::pool(measurements, reading);
    }

    choose(&mut measurements, &reading.metrics)?;
    measurements.sort_by(|a, b| a.identity().cmp(&b.identity()));
    if let Some([earlier, again]) =
        measurements.windows(2).find(|pair| pair[0].identity() == pair[1].identity())
    {
        let hint = if reading.value_field.is_some() {
            "name more key fields, or say that such rows are samples"
        } else {
            "give each result once"
        };
        return Err(Error::bad_input(format!("the key {} is a duplicate of {}", again.key, earlier.place))
            .at(&again.place)
            .old_hint(hint));
    }
    Ok(Side { format: formats.first().expect("a side has a file").0, measurements })
}

/// `None` for what does not start as JSON. JSON Lines are a list.
fn parse(file: &LoadedFile) -> Result<Option<Value>> {
    let text = file.text()?;
    if text.trim().is_empty() {
        return Err(no_rows(file));
    }
    if !text.trim_start().starts_with(['{', '[']) {
        return Ok(None);
    }
    let mut values = python::parse(&text).map_err(|error| {
        Error::bad_input(format!("it is not valid JSON: {error}"))
            .at(&file.path)
            .old_hint("check that the benchmark ran to its end")
    })?;
    Ok(if values.len() == 1 { values.pop() } else { Some(values.into()) })
}

fn read_json(file: &LoadedFile, json: &Value) -> Result<(&'static str, Vec<Measurement>)> {
    for (format, holder, sign, reader) in JSON_FORMATS {
        let Some(listed) = holder.map_or(Some(json), |field| json.get(field).filter(|rows| rows.is_array()))
        else {
            continue;
        };
        let rows = Row::list(&file.path, listed);
        if rows.is_empty() || sign.is_none_or(|field| rows.iter().any(|row| row.get(field).is_some())) {
            return Ok((format, reader(&rows)?));
        }
    }
    Err(unknown(file))
}

fn choose(measurements: &mut Vec<Measurement>, metrics: &[String]) -> Result<()> {
    let had: BTreeSet<_> = measurements.iter().map(Measurement::identity).collect();
    for (one, metric) in measurements.iter().flat_map(|one| metrics.iter().map(move |metric| (one, metric))) {
        if !had.contains(&(&one.key, metric)) {
            let known = had.iter().filter(|(key, _)| **key == one.key).map(|(_, metric)| metric);
            return Err(Error::bad_input(format!("it has no metric {metric}"))
                .at(&one.place)
                .suggest(metric, known));
        }
    }
    measurements.retain(|one| if metrics.is_empty() { one.is_usual } else { metrics.contains(&one.metric) });
    Ok(())
}

fn no_rows(file: &LoadedFile) -> Error {
    Error::bad_input("it has no rows").at(&file.path).old_hint("check that the benchmark ran")
}

fn unknown(file: &LoadedFile) -> Error {
    Error::bad_input("it has no `rows`, and is in no other format that is known")
        .at(&file.path)
        .old_hint("name its fields with --key-field and --value-field, or in a stage's `read`")
}
