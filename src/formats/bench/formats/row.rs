//! One object of a JSON file. Its errors name the file and the row.

use serde_json::Value;

use crate::{
    base::{
        error::{Error, Result},
        text::some_of,
    },
    formats::{
        bench::{
            measurement::{Key, Measurement},
            python,
            statistics::Spread,
        },
        sheet,
    },
};

pub struct Row<'a> {
    pub place: String,
    pub value: &'a Value,
}

impl<'a> Row<'a> {
    /// The items of a list, counted from 0, or else the one value.
    pub fn list(path: &str, listed: &'a Value) -> Vec<Self> {
        let row = |(at, value)| Self { place: format!("{path}, row {at}"), value };
        match listed {
            Value::Array(items) => items.iter().enumerate().map(row).collect(),
            value => vec![Self { place: path.to_owned(), value }],
        }
    }

    /// A dot leads into an object or a list. A null is no value.
    pub fn get(&self, field: &str) -> Option<&'a Value> {
        let step =
            |value: &'a Value, name: &str| value.get(name).or_else(|| value.get(name.parse::<usize>().ok()?));
        self.value
            .get(field)
            .or_else(|| field.split('.').try_fold(self.value, step))
            .filter(|value| !value.is_null())
    }

    pub fn refusal(&self, message: impl ToString) -> Error {
        Error::bad_input(message).at(&self.place)
    }

    pub fn require(&self, field: &str) -> Result<&'a Value> {
        let known =
            self.value.as_object().into_iter().flat_map(|fields| fields.keys()).filter(|&name| name != field);
        self.get(field).ok_or_else(|| {
            self.refusal(format!("it has no {field}"))
                .old_hint(format!("it has {}", some_of(&Vec::from_iter(known), 12)))
        })
    }

    /// It may come as text.
    pub fn number(&self, field: &str) -> Result<f64> {
        self.as_number(field, self.require(field)?)
    }

    /// One of several, whose mean would hide which row is wrong.
    pub fn sample(&self, field: &str) -> Result<f64> {
        check_sample(field, self.number(field)?).map_err(|error| error.at(&self.place))
    }

    /// A list of numbers, or one.
    pub fn numbers(&self, field: &str) -> Result<Vec<f64>> {
        let value = self.require(field)?;
        value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice)
            .iter()
            .map(|item| self.as_number(field, item))
            .collect()
    }

    fn as_number(&self, field: &str, value: &Value) -> Result<f64> {
        match value {
            Value::String(text) => sheet::number(field, text).map_err(|error| error.at(&self.place)),
            other => other.as_f64().ok_or_else(|| self.refusal(format!("{field} is not a number"))),
        }
    }

    pub fn integer(&self, field: &str) -> Result<i64> {
        let number = self.number(field)?;
        let is_whole = number.fract() == 0.0 && number.abs() <= 2_f64.powi(53);
        is_whole
            .then_some(number as i64)
            .ok_or_else(|| self.refusal(format!("{field} is {number}, which is not an integer")))
    }

    /// What Python's `str()` gives.
    pub fn text(&self, field: &str) -> Result<String> {
        match self.require(field)? {
            Value::String(text) => Ok(text.clone()),
            Value::Bool(flag) => Ok(if *flag { "True" } else { "False" }.to_owned()),
            Value::Number(number) => Ok(number
                .as_f64()
                .filter(|_| number.is_f64())
                .map_or_else(|| number.to_string(), python::float)),
            _ => Err(self.refusal(format!("{field} is neither text nor a number"))),
        }
    }

    /// From the fields with the standard deviation and the number of samples, if it has both.
    pub fn spread(&self, deviation: &str, samples: &str) -> Option<Spread> {
        Spread::of(self.number(deviation).ok()?, self.number(samples).ok()?)
    }

    /// Those of some fields, each with its unit, that it has. They are compared only on request.
    pub fn extras(&self, key: &Key, fields: &[(&str, &str)]) -> Vec<Measurement> {
        let read = |&(field, unit): &(&str, &str)| {
            Some(
                Measurement::new(&self.place, key, field, unit, (self.number(field).ok()?, None))
                    .usual(false),
            )
        };
        fields.iter().filter_map(read).collect()
    }

    /// Refuses a row in which `field` says that the benchmark failed.
    pub fn check_no(&self, field: &str) -> Result<()> {
        self.get(field).filter(|value| python::is_true(value)).map_or(Ok(()), |value| {
            let said = console::truncate_str(&value.to_string(), 200, "…").into_owned();
            Err(self
                .refusal(format!("the benchmark failed: its {field} is {said}"))
                .old_hint("put that right, and run it again"))
        })
    }
}

/// A clock may be too coarse for one sample, so 0 is allowed.
pub fn check_sample(field: &str, sample: f64) -> Result<f64> {
    if (0.0..f64::INFINITY).contains(&sample) {
        return Ok(sample);
    }
    Err(Error::bad_input(format!("{field} is {sample}, which is not finite and positive"))
        .old_hint("run that benchmark again"))
}
