//! Reads the fields of one object of a JSON result file, with errors that name the file and the row.

use serde_json::Value;

use crate::{
    base::error::{Error, Result},
    formats::{
        bench::{
            BenchReadError,
            measurement::{Measurement, MeasurementKey},
            python,
            statistics::{MeasuredValue, Spread, is_finite_from_zero},
        },
        sheet,
    },
};

pub struct ResultRow<'a> {
    /// The file and the row's number in it, for messages.
    pub place: String,
    pub value: &'a Value,
}

impl<'a> ResultRow<'a> {
    /// Makes a row of each item of a list, counted from 0. Any other value is one row.
    pub fn list(path: &str, list: &'a Value) -> Vec<Self> {
        let Value::Array(items) = list else { return vec![Self { place: path.to_owned(), value: list }] };
        let mut rows = Vec::new();
        for (number, value) in items.iter().enumerate() {
            rows.push(Self { place: format!("{path}, row {number}"), value });
        }
        rows
    }

    /// Makes an error that names this row.
    pub fn refusal(&self, fact: BenchReadError) -> Error {
        Error::from(fact).at(&self.place)
    }

    /// Returns a field's value, unless it is absent or null. A dot in `field` leads into an object or a list, if
    /// no field has that whole name.
    pub fn get(&self, field: &str) -> Option<&'a Value> {
        let value = match self.value.get(field) {
            Some(value) => value,
            None => follow_dots(self.value, field)?,
        };
        if value.is_null() { None } else { Some(value) }
    }

    pub fn require(&self, field: &str) -> Result<&'a Value> {
        if let Some(value) = self.get(field) {
            return Ok(value);
        }
        // The field may be there with a null, and it would be no help to offer it.
        let known = self.field_names().into_iter().filter(|&name| name != field).map(str::to_owned).collect();
        Err(self.refusal(BenchReadError::NoSuchField { field: field.to_owned(), known }))
    }

    pub fn field_names(&self) -> Vec<&'a str> {
        match self.value {
            Value::Object(fields) => fields.keys().map(String::as_str).collect(),
            _ => Vec::new(),
        }
    }

    /// Reads a number, which may be written as text.
    pub fn number(&self, field: &str) -> Result<f64> {
        self.as_number(field, self.require(field)?)
    }

    /// Reads one of several numbers that are averaged. It is checked here, because the mean would hide which row
    /// is wrong.
    pub fn sample(&self, field: &str) -> Result<f64> {
        let sample = self.number(field)?;
        check_sample(&self.place, field, sample)?;
        Ok(sample)
    }

    /// Reads a list of numbers, or a single one.
    pub fn numbers(&self, field: &str) -> Result<Vec<f64>> {
        match self.require(field)? {
            Value::Array(items) => items.iter().map(|item| self.as_number(field, item)).collect(),
            single => Ok(vec![self.as_number(field, single)?]),
        }
    }

    fn as_number(&self, field: &str, value: &Value) -> Result<f64> {
        if let Value::String(text) = value {
            return sheet::number(field, text).map_err(|error| error.at(&self.place));
        }
        value.as_f64().ok_or_else(|| self.refusal(BenchReadError::NotANumber { field: field.to_owned() }))
    }

    pub fn integer(&self, field: &str) -> Result<i64> {
        let number = self.number(field)?;
        // Past 2^53, a double may have rounded the integer that was written.
        let is_whole = number.fract() == 0.0 && number.abs() <= 2_f64.powi(53);
        if !is_whole {
            return Err(self.refusal(BenchReadError::NotAnInteger { field: field.to_owned(), number }));
        }
        Ok(number as i64)
    }

    /// Reads a field as the text that Python's `str()` gives for it.
    pub fn text(&self, field: &str) -> Result<String> {
        match self.require(field)? {
            Value::String(text) => Ok(text.clone()),
            Value::Bool(true) => Ok("True".to_owned()),
            Value::Bool(false) => Ok("False".to_owned()),
            Value::Number(number) => Ok(python::number(number)),
            _ => Err(self.refusal(BenchReadError::NotText { field: field.to_owned() })),
        }
    }

    /// Reads a spread from the fields with the standard deviation and the count of samples, if the row has both.
    pub fn spread(&self, deviation_field: &str, samples_field: &str) -> Option<Spread> {
        let deviation = self.number(deviation_field).ok()?;
        let samples = self.number(samples_field).ok()?;
        Spread::of(deviation, samples)
    }

    /// Reads those of `fields` that hold a number, as measurements that are compared only on request.
    pub fn extras(&self, key: &MeasurementKey, fields: &[&str], unit: &str) -> Vec<Measurement> {
        let mut extras = Vec::new();
        for field in fields {
            if let Ok(value) = self.number(field) {
                extras.push(
                    Measurement::new(&self.place, key, field, unit, MeasuredValue::alone(value)).usual(false),
                );
            }
        }
        extras
    }

    /// Refuses a row in which `field` says that the benchmark failed.
    pub fn check_no_failure(&self, field: &str) -> Result<()> {
        match self.get(field) {
            Some(value) if python::is_true(value) => Err(self.refusal(BenchReadError::ReportsFailure {
                field: field.to_owned(),
                json: value.to_string(),
            })),
            _ => Ok(()),
        }
    }
}

/// Follows a path such as `config.sizes.0` into objects and lists.
fn follow_dots<'a>(mut value: &'a Value, path: &str) -> Option<&'a Value> {
    for step in path.split('.') {
        value = match value {
            Value::Array(items) => items.get(step.parse::<usize>().ok()?)?,
            other => other.get(step)?,
        };
    }
    Some(value)
}

/// Refuses a sample that is negative or not finite. A clock may be too coarse for one sample, so 0 is allowed.
pub fn check_sample(place: &str, field: &str, sample: f64) -> Result<()> {
    if is_finite_from_zero(sample) {
        return Ok(());
    }
    let fact = BenchReadError::NotPositive { field: field.to_owned(), value: sample };
    Err(Error::from(fact).at(place))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn row(value: &Value) -> ResultRow<'_> {
        ResultRow { place: "a.json".into(), value }
    }

    #[test]
    fn a_dot_leads_inward_unless_a_field_has_the_whole_name() {
        let value = json!({"a.b": 1, "a": {"b": 2, "sizes": [3, "4"], "none": null}});
        assert_eq!(row(&value).number("a.b").unwrap(), 1.0);
        assert_eq!(row(&value).number("a.sizes.1").unwrap(), 4.0);
        assert_eq!(row(&value).number("a.none").unwrap_err().to_string(), "a.json: it has no a.none");
    }

    #[test]
    fn a_field_reads_as_the_text_that_python_gives() {
        let value = json!({"flag": true, "whole": 2, "float": 2.0, "list": []});
        assert_eq!(
            ["flag", "whole", "float"].map(|field| row(&value).text(field).unwrap()),
            ["True", "2", "2.0"]
        );
        assert!(row(&value).text("list").is_err());
    }

    #[test]
    fn only_a_true_value_reports_a_failure() {
        for harmless in [json!(null), json!(0), json!(""), json!(false)] {
            assert!(row(&json!({"error": harmless})).check_no_failure("error").is_ok());
        }
        let error = row(&json!({"error": "OOM"})).check_no_failure("error").unwrap_err();
        assert_eq!(error.to_string(), r#"a.json: the benchmark failed: its error is "OOM""#);
    }
}
