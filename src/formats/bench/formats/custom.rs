//! Any other JSON or CSV, by the fields that the user names.

use std::collections::BTreeMap;

use serde_json::Value;

use super::row::{Row, check_sample};
use crate::{
    base::error::{Error, Result},
    formats::{
        bench::{
            measurement::{Key, Measurement},
            settings::Reading,
            statistics,
        },
        loaded_file::LoadedFile,
        sheet,
        sheet::Sheet,
    },
};

/// With no `json`, the file is CSV.
pub fn read(
    file: &LoadedFile,
    json: Option<&Value>,
    field: &str,
    reading: &Reading,
) -> Result<Vec<Measurement>> {
    let measure = |place: &str, key: Vec<String>, samples: Vec<f64>| {
        samples
            .iter()
            .try_for_each(|&sample| check_sample(field, sample).map(drop))
            .map_err(|error| error.at(place))?;
        if reading.samples && samples.len() > 1 {
            return Err(Error::bad_input(format!("{field} is a list of samples, so its row is not one"))
                .at(place)
                .old_hint("leave out --samples"));
        }
        let unit = reading.unit.as_deref().unwrap_or_default();
        let measurement =
            Measurement::new(place, &Key::of(key), field, unit, statistics::summarize(&samples));
        Ok(Measurement { better: reading.better.or(measurement.better), ..measurement })
    };
    if let Some(json) = json {
        let read = |row: &Row<'_>| {
            row.check_no("error")?;
            measure(
                &row.place,
                reading.key_fields.iter().map(|key| row.text(key)).collect::<Result<_>>()?,
                row.numbers(field)?,
            )
        };
        return rows(&file.path, json, field, reading)?.iter().map(read).collect();
    }
    let absent = || {
        Error::bad_input(format!("{} has no column {field}", file.path))
            .old_hint("name a column of its header")
    };
    let sheet = Sheet::read(file, field)?.ok_or_else(absent)?;
    let (column, keys) = (
        sheet.column(field)?,
        reading.key_fields.iter().map(|key| sheet.column(key)).collect::<Result<Vec<_>>>()?,
    );
    let read = |row| {
        sheet.check_width(row)?;
        let place = sheet.place(row);
        let value = sheet::number(field, row.cell(column)).map_err(|error| error.at(&place))?;
        measure(&place, keys.iter().map(|&key| row.cell(key).to_owned()).collect(), vec![value])
    };
    sheet.rows.iter().map(read).collect()
}

/// The list that was named, or else the file itself, or else its one list of objects.
fn rows<'a>(path: &str, json: &'a Value, field: &str, reading: &Reading) -> Result<Vec<Row<'a>>> {
    let whole = Row { place: path.to_owned(), value: json };
    if let Some(holder) = &reading.rows_field {
        return Ok(Row::list(path, whole.require(holder)?));
    }
    let fields = json.as_object().into_iter().flatten().filter(|_| whole.get(field).is_none());
    match *Vec::from_iter(fields.filter(|(_, value)| value.get(0).is_some_and(Value::is_object))) {
        [] => Ok(Row::list(path, json)),
        [(_, listed)] => Ok(Row::list(path, listed)),
        [(one, _), (other, _), ..] => Err(whole
            .refusal(format!("its rows may be {one} or {other}"))
            .old_hint("say which with --rows-field, or a stage's `read.rows_field`")),
    }
}

/// Makes one measurement of the rows that have one key, if they are samples.
pub fn pool(measurements: Vec<Measurement>, reading: &Reading) -> Vec<Measurement> {
    if !reading.samples {
        return measurements;
    }
    let mut pools = BTreeMap::new();
    for measurement in measurements {
        let value = measurement.value;
        pools.entry(measurement.key.clone()).or_insert((measurement, Vec::new())).1.push(value);
    }
    let summarize = |(first, samples): (Measurement, Vec<f64>)| {
        let (value, spread) = statistics::summarize(&samples);
        Measurement { value, spread, ..first }
    };
    pools.into_values().map(summarize).collect()
}
