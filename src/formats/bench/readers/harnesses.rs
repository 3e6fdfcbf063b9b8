//! Reads the results of hyperfine and pytest-benchmark, which both sum up their own samples.

use std::collections::BTreeMap;

use super::row::ResultRow;
use crate::{
    base::error::Result,
    formats::bench::{
        BenchReadError,
        measurement::{Measurement, MeasurementKey},
        statistics::{MeasuredValue, Spread},
    },
};

/// Reads hyperfine's `--export-json`, in which each row is one command.
pub fn hyperfine(rows: &[ResultRow<'_>]) -> Result<Vec<Measurement>> {
    let mut uses = BTreeMap::<String, usize>::new();
    for row in rows {
        *uses.entry(row.text("command")?).or_default() += 1;
    }
    let mut measurements = Vec::new();
    for row in rows {
        check_exit_codes(row)?;
        let command = row.text("command")?;
        // A parameter that only `--prepare` or `--setup` uses does not show in the command.
        let key =
            MeasurementKey::of([if uses[&command] > 1 { with_parameters(command, row)? } else { command }]);
        let mean = MeasuredValue { value: row.number("mean")?, spread: hyperfine_spread(row) };
        measurements.push(Measurement::new(&row.place, &key, "mean", "s", mean));
        measurements.extend(row.extras(&key, &["median", "min", "max", "user", "system"], "s"));
    }
    Ok(measurements)
}

/// Names a command as hyperfine prints it, such as `make (threads = 2)`.
fn with_parameters(command: String, row: &ResultRow<'_>) -> Result<String> {
    let Some(value) = row.get("parameters") else { return Ok(command) };
    let parameters = ResultRow { place: row.place.clone(), value };
    let mut settings = Vec::new();
    for name in parameters.field_names() {
        settings.push(format!("{name} = {}", parameters.text(name)?));
    }
    settings.sort();
    Ok(format!("{command} ({})", settings.join(", ")))
}

/// Refuses the times of a command that failed, which hyperfine keeps if it is told to ignore failures.
fn check_exit_codes(row: &ResultRow<'_>) -> Result<()> {
    if row.get("exit_codes").is_none() {
        return Ok(());
    }
    for code in row.numbers("exit_codes")? {
        if code != 0.0 {
            return Err(row.refusal(BenchReadError::RunFailed { code }));
        }
    }
    Ok(())
}

fn hyperfine_spread(row: &ResultRow<'_>) -> Option<Spread> {
    let deviation = row.number("stddev").ok()?;
    let runs = row.numbers("times").ok()?.len();
    Spread::of(deviation, runs as f64)
}

/// Reads pytest-benchmark's JSON. Its list of samples is optional, and often cut short, so the summary is used.
pub fn pytest(rows: &[ResultRow<'_>]) -> Result<Vec<Measurement>> {
    let mut measurements = Vec::new();
    for row in rows {
        let key = MeasurementKey::of([row.text("fullname")?]);
        let stats = ResultRow { place: row.place.clone(), value: &row.value["stats"] };
        let mean = MeasuredValue { value: stats.number("mean")?, spread: stats.spread("stddev", "rounds") };
        measurements.push(Measurement::new(&row.place, &key, "mean", "s", mean));
        measurements.extend(stats.extras(&key, &["median", "min", "max"], "s"));
        measurements.extend(stats.extras(&key, &["ops"], "calls/s"));
    }
    Ok(measurements)
}
