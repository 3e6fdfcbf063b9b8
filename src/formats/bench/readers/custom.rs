//! Reads any JSON or CSV that is in no known format, by the fields that the user names.

use std::collections::BTreeMap;

use serde_json::Value;

use super::row::{ResultRow, check_sample};
use crate::{
    base::error::{Error, Result},
    formats::{
        bench::{
            BenchReadError, ResultReading,
            measurement::{Measurement, MeasurementKey},
            statistics::MeasuredValue,
        },
        loaded_file::LoadedFile,
        sheet::{self, Sheet},
    },
};

/// Reads one measurement from each row of a file. With no `json`, the file is CSV.
pub fn read(
    file: &LoadedFile,
    json: Option<&Value>,
    value_field: &str,
    reading: &ResultReading,
) -> Result<Vec<Measurement>> {
    let format = CustomFormat { value_field, reading };
    let measurements = match json {
        Some(json) => format.read_json(&file.path, json)?,
        None => format.read_csv(file)?,
    };
    if !reading.is_replay {
        check_no_summary(&measurements)?;
    }
    Ok(measurements)
}

/// Refuses a last row that sums up the rows before it. A benchmark may well be named `sum` or `mean`, so for those
/// the value must agree too.
fn check_no_summary(measurements: &[Measurement]) -> Result<()> {
    let Some((last, others)) = measurements.split_last() else { return Ok(()) };
    let key = last.key.to_string();
    let total: f64 = others.iter().map(|measurement| measurement.value).sum();
    // A spreadsheet rounds what it shows.
    let is_near = |expected: f64| others.len() > 1 && (last.value - expected).abs() <= 0.01 * expected;
    let is_summary = match key.trim().trim_end_matches(':').to_lowercase().as_str() {
        "total" | "totals" | "grand total" => !others.is_empty(),
        "sum" => is_near(total),
        "mean" | "average" | "avg" => is_near(total / others.len() as f64),
        _ => false,
    };
    if is_summary {
        return Err(Error::from(BenchReadError::SummaryRow { key }).at(&last.place));
    }
    Ok(())
}

/// The user's description of a result file.
struct CustomFormat<'a> {
    value_field: &'a str,
    reading: &'a ResultReading,
}

impl CustomFormat<'_> {
    fn read_json(&self, path: &str, json: &Value) -> Result<Vec<Measurement>> {
        let mut measurements = Vec::new();
        for row in ResultRow::list(path, self.find_rows(path, json)?) {
            row.check_no_failure("error")?;
            let mut key = Vec::new();
            for field in &self.reading.key_fields {
                key.push(row.text(field)?);
            }
            let samples = row.numbers(self.value_field)?;
            measurements.push(self.measurement(&row.place, &MeasurementKey::of(key), &samples)?);
        }
        Ok(measurements)
    }

    /// Finds the part of a JSON file that holds its rows.
    fn find_rows<'j>(&self, path: &str, json: &'j Value) -> Result<&'j Value> {
        let whole = ResultRow { place: path.to_owned(), value: json };
        if let Some(rows_field) = &self.reading.rows_field {
            return whole.require(rows_field);
        }
        // A file that has the value itself is the one row.
        if whole.get(self.value_field).is_some() {
            return Ok(json);
        }
        // Otherwise the rows are the file's one list of objects, if it has such a field.
        let mut lists = whole.field_names();
        lists.retain(|&name| json[name].get(0).is_some_and(Value::is_object));
        match lists[..] {
            [] => Ok(json),
            [only] => Ok(&json[only]),
            [one, other, ..] => {
                Err(whole.refusal(BenchReadError::AmbiguousRows { one: one.into(), other: other.into() }))
            }
        }
    }

    fn read_csv(&self, file: &LoadedFile) -> Result<Vec<Measurement>> {
        let Some(sheet) = Sheet::read(file, self.value_field)? else {
            let field = self.value_field.to_owned();
            return Err(BenchReadError::NoValueColumn { path: file.path.clone(), field }.into());
        };
        let value_column = sheet.column(self.value_field)?;
        let mut key_columns = Vec::new();
        for field in &self.reading.key_fields {
            key_columns.push(sheet.column(field)?);
        }

        let mut measurements = Vec::new();
        for row in &sheet.rows {
            sheet.check_width(row)?;
            let place = sheet.place(row);
            let value =
                sheet::number(self.value_field, row.cell(value_column)).map_err(|error| error.at(&place))?;
            let key = MeasurementKey::of(key_columns.iter().map(|&column| row.cell(column)));
            measurements.push(self.measurement(&place, &key, &[value])?);
        }
        Ok(measurements)
    }

    /// Makes the measurement of one row, from its one value or its list of samples.
    fn measurement(&self, place: &str, key: &MeasurementKey, samples: &[f64]) -> Result<Measurement> {
        for &sample in samples {
            check_sample(place, self.value_field, sample)?;
        }
        if self.reading.samples && samples.len() > 1 {
            let fact = BenchReadError::RowHasSamples { field: self.value_field.to_owned() };
            return Err(Error::from(fact).at(place));
        }
        let unit = self.reading.unit.as_deref().unwrap_or_default();
        let mut measurement =
            Measurement::new(place, key, self.value_field, unit, MeasuredValue::mean_of(samples));
        // The user's word overrides what the unit suggests.
        if let Some(better) = self.reading.better {
            measurement.better = Some(better);
        }
        Ok(measurement)
    }
}

/// Replaces the rows that have one key by their mean, which keeps the place of the first of them.
pub fn pool_samples(rows: Vec<Measurement>) -> Vec<Measurement> {
    let mut by_key = BTreeMap::<MeasurementKey, Vec<Measurement>>::new();
    for row in rows {
        by_key.entry(row.key.clone()).or_default().push(row);
    }
    let mut pooled = Vec::new();
    for mut rows in by_key.into_values() {
        let samples: Vec<f64> = rows.iter().map(|row| row.value).collect();
        let MeasuredValue { value, spread } = MeasuredValue::mean_of(&samples);
        let first = rows.swap_remove(0);
        pooled.push(Measurement { value, spread, ..first });
    }
    pooled
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_rows_are_the_file_itself_or_its_one_list_of_objects() {
        let format = CustomFormat { value_field: "time", reading: &ResultReading::default() };
        let rows = |json: Value| format.find_rows("a.json", &json).cloned();

        let one_row = json!({"time": 1, "runs": [{}]});
        assert_eq!(rows(one_row.clone()).unwrap(), one_row);
        assert_eq!(rows(json!({"sizes": [1], "runs": [{"time": 1}]})).unwrap(), json!([{"time": 1}]));
        let error = rows(json!({"cold": [{}], "warm": [{}]})).unwrap_err();
        assert_eq!(error.to_string(), "a.json: its rows may be cold or warm");
    }
}
