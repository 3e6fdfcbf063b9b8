//! Reads the metrics that a stage has written: single values, and curves.
//!
//! Invariant: a file that is read once gives the same values for ever, because an audit holds signed metrics against
//! it. Curves are only drawn, and may change.

mod rows;
mod sheet;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

pub use self::rows::AXES as STEP_COLUMNS;
use self::rows::MetricRows;
use super::{
    loaded_file::LoadedFile,
    values::{self, NestedValue, ValueFormat},
};
use crate::base::error::{Error, ErrorKind, Fact, Result};

/// A stage may have this many metrics. They are signed, and every command that reads the stage's history loads them.
pub const MOST_METRICS: usize = 1000;
pub const LONGEST_METRICS_FILE_BYTES: u64 = 16 << 20;
/// A longer text is a report, and no metric.
const LONGEST_TEXT_BYTES: usize = 200;

#[derive(Debug, thiserror::Error)]
pub enum MetricsFileError {
    #[error("it has more than {MOST_METRICS} metrics")]
    TooMany,
    #[error("it is longer than 16 MiB")]
    TooLong,
    #[error("it has no named values")]
    NoValues,
    #[error("it has two metrics that are called {name}")]
    Repeated { name: String },
    #[error("its first row has a number where a column's name belongs")]
    NoHeader,
    #[error("line {line} has {cells} cells, but the header has {columns}")]
    WideRow { line: u64, cells: usize, columns: usize },
    #[error("line {line} has {text}, whose comma may mark decimals or thousands")]
    AmbiguousComma { line: u64, text: String },
}

impl Fact for MetricsFileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// The values that a metric has taken on the way.
pub struct MetricCurve {
    pub name: String,
    /// What the first number of each point counts, such as `epoch`.
    pub axis: String,
    pub points: Vec<(f64, f64)>,
}

#[derive(Default)]
pub struct MetricsFile {
    values: Vec<(String, NestedValue)>,
    pub curves: Vec<MetricCurve>,
}

impl MetricsFile {
    /// Reads a file by its extension.
    pub fn read(file: &LoadedFile) -> Result<Self> {
        let text = file.text()?;
        Self::parse(&file.path, &text).map_err(|error| error.at(&file.path))
    }

    fn parse(path: &str, text: &str) -> Result<Self> {
        let mut found = Self::default();
        match values::extension(path).as_str() {
            "csv" | "tsv" => sheet::read(text, &mut found)?,
            "jsonl" | "ndjson" => found.add("", &values::json_lines(text)?)?,
            _ => found.add("", &NestedValue::parse(text, ValueFormat::of(path))?)?,
        }
        if found.values.is_empty() && found.curves.is_empty() {
            return Err(MetricsFileError::NoValues.into());
        }
        let mut names = BTreeSet::new();
        if let Some((name, _)) = found.values.iter().find(|(name, _)| !names.insert(name)) {
            return Err(MetricsFileError::Repeated { name: name.clone() }.into());
        }
        Ok(found)
    }

    /// Adds all that lies in `value`, under names that start with `key`.
    fn add(&mut self, key: &str, value: &NestedValue) -> Result<(), MetricsFileError> {
        for (name, leaf) in value.leaves(key) {
            match leaf {
                NestedValue::List(items) => self.add_list(&name, items)?,
                _ if name.is_empty() => {}
                scalar => self.add_value(name, scalar)?,
            }
        }
        Ok(())
    }

    fn add_value(&mut self, name: String, value: &NestedValue) -> Result<(), MetricsFileError> {
        if value.word().is_none_or(|word| word.len() > LONGEST_TEXT_BYTES) {
            return Ok(());
        }
        if self.values.len() == MOST_METRICS {
            return Err(MetricsFileError::TooMany);
        }
        self.values.push((name, value.clone()));
        Ok(())
    }

    /// A list of tables is a log. A list of numbers is only a curve, since its last item may be that of a class.
    fn add_list(&mut self, key: &str, items: &[NestedValue]) -> Result<(), MetricsFileError> {
        let numbers: Option<Vec<f64>> = items.iter().map(NestedValue::as_number).collect();
        if let Some(numbers) = numbers {
            if numbers.len() > 1 {
                let points = (0_u32..).map(f64::from).zip(numbers).collect();
                self.curves.push(MetricCurve { name: key.to_owned(), axis: "position".to_owned(), points });
            }
            return Ok(());
        }
        let mut rows = MetricRows::default();
        for item in items.iter().filter(|item| matches!(item, NestedValue::Table(_))) {
            let leaves = item.leaves("");
            rows.add(leaves.iter().map(|(name, value)| (name.as_str(), *value)))?;
        }
        rows.finish(key, self)
    }
}

/// Returns the metrics of a stage's files, as they are signed. A name that several files have gets the end of each
/// one's path before it, as in `test.json:loss`.
pub fn signed_metrics(files: &[LoadedFile]) -> Result<BTreeMap<String, Value>> {
    let mut by_name: BTreeMap<String, Vec<(&str, Value)>> = BTreeMap::new();
    for file in files {
        for (name, value) in MetricsFile::read(file)?.values {
            by_name.entry(name).or_default().push((&file.path, value.to_json()));
        }
    }
    let mut metrics = BTreeMap::new();
    for (name, values) in by_name {
        let is_shared = values.len() > 1;
        for (path, value) in values {
            let name = if is_shared { format!("{}:{name}", telling_end(path, files)) } else { name.clone() };
            if metrics.insert(name.clone(), value).is_some() {
                return Err(Error::from(MetricsFileError::Repeated { name }).at(path));
            }
            if metrics.len() > MOST_METRICS {
                return Err(Error::from(MetricsFileError::TooMany).at("with all its files together"));
            }
        }
    }
    Ok(metrics)
}

/// Returns the shortest end of a path that no other of the files has. The points of a sweep so get the same names.
pub fn telling_end<'a>(path: &'a str, files: &[LoadedFile]) -> &'a str {
    for (slash, _) in path.rmatch_indices('/') {
        let end = &path[slash + 1..];
        if files.iter().filter(|file| std::path::Path::new(&file.path).ends_with(end)).count() == 1 {
            return end;
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(path: &str, text: &str) -> LoadedFile {
        LoadedFile { path: path.to_owned(), bytes: text.into() }
    }

    fn read(path: &str, text: &str) -> String {
        match signed_metrics(&[file(path, text)]) {
            Ok(metrics) => serde_json::to_string(&metrics).unwrap(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_log_gives_its_last_values_however_it_was_saved() {
        for (path, text) in [
            ("m.csv", "epoch,loss\n1,0.5\n2,0.25\n"),
            ("m.csv", "\u{feff}Run 7;\r\n;\r\n\"epoch\";loss;;\r\n1;0,5\r\n\r\n2; 0,25\r\n;;\r\n"),
            ("m.csv", "sep=;\nepoch;loss\n2;0.25\n"),
            ("m.tsv", "epoch\tloss\r1\t0.25\r2\t\r"),
            ("m.csv", ",epoch,loss\n0,1,0.5\n1,2,0.25\n"),
            ("m.csv", "metric,value\nepoch,2\nloss,0.25\n"),
            ("m.csv", "epoch,2\nloss,0.25\n"),
            ("m.jsonl", "{\"epoch\": 1, \"loss\": 0.5}\n\n{\"epoch\": 2, \"loss\": 0.25}\n"),
            ("m.json", r#"[{"epoch": 1, "loss": 0.5}, {"epoch": 2.0, "loss": 0.25}]"#),
            ("m.yaml", "epoch: 2\nloss: 0.25\nby_class: [1, 2]\n"),
        ] {
            assert_eq!(read(path, text), r#"{"epoch":2,"loss":0.25}"#, "{text:?}");
        }
        let curves = MetricsFile::read(&file("m.csv", "epoch,loss\n1,0.5\n2,\n3,0.25\n")).unwrap().curves;
        assert_eq!(curves.len(), 1);
        assert_eq!(
            (curves[0].axis.as_str(), &curves[0].points[..]),
            ("epoch", &[(1.0, 0.5), (3.0, 0.25)][..])
        );
    }

    #[test]
    fn named_rows_and_nested_keys_give_dotted_names() {
        let expected = r#"{"test.f1":"NaN","test.n":2,"train.f1":0.5,"train.n":8}"#;
        assert_eq!(read("m.csv", "split,f1,n\ntrain,0.5,8\ntest,nan,2\n"), expected);
        assert_eq!(
            read("m.json", r#"{"train": {"f1": 0.5, "n": 8}, "test": {"f1": NaN, "n": 2}}"#),
            expected
        );

        let files = [file("a/1/m.json", r#"{"x": 1, "y": 2}"#), file("a/2/m.json", r#"{"x": 3}"#)];
        assert_eq!(
            Vec::from_iter(signed_metrics(&files).unwrap().into_keys()),
            ["1/m.json:x", "2/m.json:x", "y"]
        );
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        let wide: Vec<_> = (0..=MOST_METRICS).map(|number| format!("m{number}: 1")).collect();
        for (path, text, message) in [
            ("m.csv", "1,0.5\n2,0.25\n", "its first row has a number"),
            ("m.csv", "epoch,loss\n1,0,5\n", "line 2 has 3 cells"),
            ("m.csv", "epoch;loss\n1;1,234\n", "line 2 has 1,234"),
            ("m.csv", "loss,loss\n1,2\n", "two metrics that are called loss"),
            ("m.csv", "loss\n", "no named values"),
            ("m.json", r#"{"a.b": 1, "a": {"b": 2}}"#, "two metrics that are called a.b"),
            ("m.json", "0.5", "no named values"),
            ("m.json", r#"{"a": 1"#, "not valid JSON"),
            ("m.yaml", &wide.join("\n"), "more than 1000 metrics"),
        ] {
            assert!(read(path, text).contains(message), "{text:?}: {}", read(path, text));
        }
    }
}
