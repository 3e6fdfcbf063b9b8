//! Reads trtexec's `--exportTimes`, and the CSV of Triton's perf_analyzer.

use super::row::ResultRow;
use crate::{
    base::error::Result,
    formats::{
        bench::{
            measurement::{Measurement, MeasurementKey},
            statistics::MeasuredValue,
        },
        loaded_file::LoadedFile,
        sheet::{self, Sheet},
    },
};

const THROUGHPUT: &str = "Inferences/Second";
/// perf_analyzer's columns that start like this hold the time of one phase of a request.
const PHASE_PREFIXES: [&str; 3] = ["client ", "server ", "network+"];

/// Reads trtexec's times. Each row is one inference, and so one sample of each metric.
pub fn trtexec(rows: &[ResultRow<'_>]) -> Result<Vec<Measurement>> {
    let key = MeasurementKey::of(["inference"]);
    let mut measurements = Vec::new();
    for metric in ["latencyMs", "computeMs", "h2dMs", "d2hMs"] {
        let Some(first) = rows.iter().find(|row| row.get(metric).is_some()) else { continue };
        let mut samples = Vec::new();
        for row in rows {
            samples.push(row.sample(metric)?);
        }
        let mean = MeasuredValue::mean_of(&samples);
        measurements
            .push(Measurement::new(&first.place, &key, metric, "ms", mean).usual(metric == "latencyMs"));
    }
    Ok(measurements)
}

/// Reads perf_analyzer's CSV, in which each row is one level of load. Returns `None` for any other file.
pub fn perf_analyzer(file: &LoadedFile) -> Result<Option<Vec<Measurement>>> {
    let Some(sheet) = Sheet::read(file, THROUGHPUT)? else { return Ok(None) };
    let load_column = match sheet.find("Request Rate") {
        Some(column) => column,
        None => sheet.column("Concurrency")?,
    };
    let load_name = sheet.header[load_column].to_lowercase();
    let throughput_column = sheet.column(THROUGHPUT)?;

    let mut measurements = Vec::new();
    for row in &sheet.rows {
        sheet.check_width(row)?;
        let place = sheet.place(row);
        let number_in = |column: usize| {
            sheet::number(&sheet.header[column], row.cell(column)).map_err(|error| error.at(&place))
        };

        let key = MeasurementKey::of([format!("{load_name}={}", number_in(load_column)?)]);
        let throughput = MeasuredValue::alone(number_in(throughput_column)?);
        measurements.push(Measurement::new(&place, &key, THROUGHPUT, "inferences/s", throughput));

        for (column, metric) in sheet.header.iter().enumerate() {
            let name = metric.to_lowercase();
            let is_latency = name.ends_with(" latency");
            let is_phase = PHASE_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
            if is_latency || is_phase {
                let is_percentile = is_latency && name.starts_with('p');
                let time = MeasuredValue::alone(number_in(column)?);
                measurements.push(Measurement::new(&place, &key, metric, "us", time).usual(is_percentile));
            }
        }
    }
    Ok(Some(measurements))
}
