//! Recognises result files by their content, and reads them into measurements.

mod criterion;
mod custom;
mod google;
mod harnesses;
mod nvidia;
mod row;
mod vllm;

use std::collections::BTreeSet;

use serde_json::Value;

pub(super) use self::criterion::{CRITERION_CHANGE_UNIT, CRITERION_ESTIMATES, CRITERION_FILES};
use self::{criterion::CriterionFiles, row::ResultRow};
use super::{BenchReadError, ResultReading, measurement::Measurement, python};
use crate::{
    base::error::{Error, Result},
    formats::loaded_file::LoadedFile,
};

/// This is the name of the repeat check's format, and also of the field that holds its rows.
pub(super) const REPEAT_CHECK: &str = "rows";
const CRITERION: &str = "criterion";

/// How to recognise and read the results of a tool that writes one JSON file.
struct JsonResultFormat {
    /// The name by which events and messages know the format.
    name: &'static str,
    /// The field that holds the list of rows. With none, the file itself is the list, or the one row.
    rows_field: Option<&'static str>,
    /// A field that some row must have, which tells this format from others.
    telltale_field: Option<&'static str>,
    read: fn(&[ResultRow<'_>]) -> Result<Vec<Measurement>>,
}

/// A file is read as the first of these formats that fits it.
const JSON_FORMATS: [JsonResultFormat; 7] = [
    JsonResultFormat {
        name: REPEAT_CHECK,
        rows_field: Some(REPEAT_CHECK),
        telltale_field: None,
        read: vllm::repeat_check,
    },
    JsonResultFormat {
        name: "google-benchmark",
        rows_field: Some("benchmarks"),
        telltale_field: Some("time_unit"),
        read: google::read,
    },
    JsonResultFormat {
        name: "pytest-benchmark",
        rows_field: Some("benchmarks"),
        telltale_field: Some("stats"),
        read: harnesses::pytest,
    },
    JsonResultFormat {
        name: "hyperfine",
        rows_field: Some("results"),
        telltale_field: Some("command"),
        read: harnesses::hyperfine,
    },
    JsonResultFormat {
        name: "vllm-attention",
        rows_field: None,
        telltale_field: Some("config.batch_spec"),
        read: vllm::attention,
    },
    JsonResultFormat {
        name: "vllm-serving",
        rows_field: None,
        telltale_field: Some("output_throughput"),
        read: vllm::serving,
    },
    JsonResultFormat {
        name: "trtexec",
        rows_field: None,
        telltale_field: Some("latencyMs"),
        read: nvidia::trtexec,
    },
];

impl JsonResultFormat {
    /// Returns the rows of a file, or `None` if the file is not in this format.
    fn rows<'a>(&self, path: &str, json: &'a Value) -> Option<Vec<ResultRow<'a>>> {
        let list = match self.rows_field {
            Some(field) => json.get(field).filter(|list| list.is_array())?,
            None => json,
        };
        let rows = ResultRow::list(path, list);
        let fits = match self.telltale_field {
            // An empty list fits, so that the user hears that there are no rows, and not that the format is unknown.
            Some(field) => rows.is_empty() || rows.iter().any(|row| row.get(field).is_some()),
            None => true,
        };
        if fits { Some(rows) } else { None }
    }
}

/// The measurements in some result files, and the name of their format.
pub struct BenchResults {
    pub format: &'static str,
    pub measurements: Vec<Measurement>,
}

/// Reads the files of one run, of which there must be at least one. The result has the metrics that `reading`
/// asks for, sorted by key and metric, and each once.
pub fn read(files: &[LoadedFile], reading: &ResultReading) -> Result<BenchResults> {
    let mut results = read_files(files, reading)?;
    let is_custom_format = reading.value_field.is_some();
    if is_custom_format && reading.samples {
        results.measurements = custom::pool_samples(results.measurements);
    }
    choose_metrics(&mut results.measurements, &reading.metrics)?;
    results.measurements.sort_by(|a, b| a.identity().cmp(&b.identity()));
    check_no_duplicates(&results.measurements, is_custom_format)?;
    Ok(results)
}

/// Reads every measurement in the files, which must all have one format.
fn read_files(files: &[LoadedFile], reading: &ResultReading) -> Result<BenchResults> {
    let (first_file, other_files) = files.split_first().expect("a side has a file");
    let mut criterion = CriterionFiles::default();
    let mut all = read_file(first_file, reading, &mut criterion)?;
    for file in other_files {
        let results = read_file(file, reading, &mut criterion)?;
        if results.format != all.format {
            let mixed = BenchReadError::MixedFormats {
                path: file.path.clone(),
                format: results.format,
                first_path: first_file.path.clone(),
                first_format: all.format,
            };
            return Err(mixed.into());
        }
        all.measurements.extend(results.measurements);
    }
    all.measurements.extend(criterion.into_measurements()?);
    Ok(all)
}

/// Reads one file. A file of criterion's is only part of a benchmark, so it is added to `criterion` instead.
fn read_file(
    file: &LoadedFile,
    reading: &ResultReading,
    criterion: &mut CriterionFiles,
) -> Result<BenchResults> {
    let json = parse_json(file)?;
    let results = if let Some(value_field) = &reading.value_field {
        let measurements = custom::read(file, json.as_ref(), value_field, reading)?;
        BenchResults { format: "custom", measurements }
    } else if let Some(json) = &json {
        // A repeat check may have other fields beside its rows, and is not criterion's whatever they are called.
        if json.get(REPEAT_CHECK).is_none() && criterion.add(&file.path, json)? {
            return Ok(BenchResults { format: CRITERION, measurements: Vec::new() });
        }
        read_known_json(file, json)?
    } else if let Some(measurements) = nvidia::perf_analyzer(file)? {
        BenchResults { format: "perf_analyzer", measurements }
    } else {
        return Err(refusal(file, BenchReadError::UnknownFormat));
    };
    if results.measurements.is_empty() {
        return Err(refusal(file, BenchReadError::NoRows));
    }
    Ok(results)
}

/// Parses a file as JSON, or returns `None` if it does not start as JSON does. JSON Lines become a list.
fn parse_json(file: &LoadedFile) -> Result<Option<Value>> {
    let text = file.text()?;
    if text.trim().is_empty() {
        return Err(refusal(file, BenchReadError::NoRows));
    }
    if !text.trim_start().starts_with(['{', '[']) {
        if starts_with_comment_before_json(&text) {
            return Err(refusal(file, BenchReadError::JsonComment));
        }
        return Ok(None);
    }
    match python::parse(&text) {
        Ok(mut values) if values.len() == 1 => Ok(values.pop()),
        Ok(values) => Ok(Some(Value::Array(values))),
        Err(source) => Err(refusal(file, BenchReadError::InvalidJson { source })),
    }
}

/// A table may have a comment for a title too, so what follows the comment must be JSON.
fn starts_with_comment_before_json(text: &str) -> bool {
    let mut rest = text.trim_start();
    loop {
        let end = if rest.starts_with("/*") {
            "*/"
        } else if rest.starts_with("//") || rest.starts_with('#') {
            "\n"
        } else {
            return rest.starts_with(['{', '[']) && python::parse(rest).is_ok();
        };
        let Some((_, after)) = rest.split_once(end) else { return false };
        rest = after.trim_start();
    }
}

fn read_known_json(file: &LoadedFile, json: &Value) -> Result<BenchResults> {
    for format in &JSON_FORMATS {
        if let Some(rows) = format.rows(&file.path, json) {
            return Ok(BenchResults { format: format.name, measurements: (format.read)(&rows)? });
        }
    }
    Err(refusal(file, BenchReadError::UnknownFormat))
}

fn refusal(file: &LoadedFile, fact: BenchReadError) -> Error {
    Error::from(fact).at(&file.path)
}

/// Keeps the `metrics` that the user named, which every key must have, or else the usual ones.
fn choose_metrics(measurements: &mut Vec<Measurement>, metrics: &[String]) -> Result<()> {
    if metrics.is_empty() {
        measurements.retain(|measurement| measurement.is_usual);
        return Ok(());
    }
    let present: BTreeSet<_> = measurements.iter().map(Measurement::identity).collect();
    for measurement in measurements.iter() {
        for metric in metrics {
            if !present.contains(&(&measurement.key, metric)) {
                let of_this_key = present.iter().filter(|(key, _)| **key == measurement.key);
                let known = of_this_key.map(|(_, metric)| metric.to_string()).collect();
                let fact = BenchReadError::NoSuchMetric { metric: metric.clone(), known };
                return Err(Error::from(fact).at(&measurement.place));
            }
        }
    }
    measurements.retain(|measurement| metrics.contains(&measurement.metric));
    Ok(())
}

fn check_no_duplicates(sorted: &[Measurement], is_custom_format: bool) -> Result<()> {
    for (earlier, later) in sorted.iter().zip(sorted.iter().skip(1)) {
        if earlier.identity() == later.identity() {
            let fact = BenchReadError::DuplicateKey {
                key: later.key.to_string(),
                earlier_place: earlier.place.clone(),
                is_custom_format,
            };
            return Err(Error::from(fact).at(&later.place));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HYPERFINE: &str = r#"{"results": [{"command": "ls", "mean": 2, "median": 3}]}"#;
    const TRTEXEC: &str = r#"[{"latencyMs": 1000}, {"latencyMs": 3000}]"#;

    /// Reads files with these contents, and lists the format and then each measurement.
    fn listed(contents: &[&str], reading: Value) -> Result<Vec<String>, String> {
        let mut files = Vec::new();
        for (number, content) in contents.iter().enumerate() {
            files.push(LoadedFile { path: format!("file{number}"), bytes: content.as_bytes().to_vec() });
        }
        let results =
            read(&files, &serde_json::from_value(reading).unwrap()).map_err(|error| error.to_string())?;
        let mut lines = vec![results.format.to_owned()];
        for one in results.measurements {
            lines.push(format!("{} {} {} {}", one.key, one.metric, one.value, one.unit));
        }
        Ok(lines)
    }

    #[test]
    fn a_format_is_known_by_its_content() {
        assert_eq!(listed(&[HYPERFINE], json!({})).unwrap(), ["hyperfine", "ls mean 2 s"]);
        assert_eq!(listed(&[TRTEXEC], json!({})).unwrap(), ["trtexec", "inference latencyMs 2 s"]);
        assert_eq!(
            listed(&["Concurrency,Inferences/Second,p99 latency\n4,80,500000\n"], json!({})).unwrap(),
            [
                "perf_analyzer",
                "concurrency=4 Inferences/Second 80 inferences/s",
                "concurrency=4 p99 latency 0.5 s"
            ]
        );
        assert!(listed(&[r#"{"a": 1}"#], json!({})).unwrap_err().contains("no other format"));
        assert_eq!(listed(&[r#"{"results": []}"#], json!({})).unwrap_err(), "file0: it has no rows");
    }

    #[test]
    fn repetitions_of_google_benchmark_are_averaged_under_a_name_without_their_count() {
        let row = |time| json!({"name": "sort/8/repeats:2", "real_time": time, "time_unit": "s"});
        let file = json!({"benchmarks": [row(1), row(3)]}).to_string();
        assert_eq!(listed(&[&file], json!({})).unwrap(), ["google-benchmark", "sort/8 real_time 2 s"]);
    }

    #[test]
    fn the_files_of_a_criterion_benchmark_are_read_together() {
        let name = r#"{"full_id": "fib"}"#;
        let samples = r#"{"iters": [1, 2], "times": [1e9, 6e9]}"#;
        assert_eq!(listed(&[name, samples], json!({})).unwrap(), ["criterion", "fib mean 2 s"]);
        assert_eq!(listed(&[name], json!({})).unwrap_err(), "file0: it holds a name, and no measurement");
        assert_eq!(listed(&[name, name], json!({})).unwrap_err(), "file1: it is a duplicate of file0");
    }

    #[test]
    fn a_named_metric_replaces_the_usual_ones_and_must_be_there() {
        assert_eq!(
            listed(&[HYPERFINE], json!({"metrics": "median"})).unwrap(),
            ["hyperfine", "ls median 3 s"]
        );
        assert_eq!(
            listed(&[HYPERFINE], json!({"metrics": "p99"})).unwrap_err(),
            "file0, row 0: it has no metric p99"
        );
    }

    #[test]
    fn a_comment_before_json_and_a_skipped_benchmark_are_named() {
        for comment in ["// by hand\n", "# by hand\n", "/* by\nhand */ "] {
            let error = listed(&[&format!("{comment}{HYPERFINE}")], json!({})).unwrap_err();
            assert_eq!(error, "file0: it starts with a comment, which JSON does not allow");
        }
        let row = json!({"name": "sort", "skipped": true, "skip_message": "no GPU", "time_unit": "s"});
        let error = listed(&[&json!({"benchmarks": [row]}).to_string()], json!({})).unwrap_err();
        assert_eq!(error, "file0, row 0: the benchmark sort was skipped: no GPU");
    }

    #[test]
    fn parameters_tell_apart_the_runs_of_one_command() {
        let row =
            |command, threads| json!({"command": command, "mean": 2, "parameters": {"threads": threads}});
        let file = json!({"results": [row("make", "1"), row("make", "2"), row("ls 2", "2")]}).to_string();
        assert_eq!(
            listed(&[&file], json!({})).unwrap()[1..],
            ["ls 2 mean 2 s", "make (threads = 1) mean 2 s", "make (threads = 2) mean 2 s"]
        );
    }

    #[test]
    fn a_last_row_of_totals_is_refused() {
        let reading = json!({"key_fields": "name", "value_field": "ms"});
        let error = listed(&["name,ms\na,1\nb,2\nTotal,3\n"], reading.clone()).unwrap_err();
        assert_eq!(error, "file0:4: the last row, Total, sums up the others and is no result");
        assert!(listed(&["name,ms\nmin,1\nmax,2\nsum,7\n"], reading).is_ok());
    }

    #[test]
    fn one_side_is_from_one_tool() {
        let error = listed(&[HYPERFINE, TRTEXEC], json!({})).unwrap_err();
        assert_eq!(error, "file1 is from trtexec, but file0 is from hyperfine");
    }

    #[test]
    fn rows_with_one_key_are_refused_unless_they_are_samples() {
        let csv = "name,size\na,1\na,3\n";
        let mut reading = json!({"key_fields": "name", "value_field": "size", "unit": "MB"});
        assert_eq!(
            listed(&[csv], reading.clone()).unwrap_err(),
            "file0:3: the key a is a duplicate of file0:2"
        );
        reading["samples"] = true.into();
        assert_eq!(listed(&[csv], reading).unwrap(), ["custom", "a size 2 MB"]);
    }
}
