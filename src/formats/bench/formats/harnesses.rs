//! hyperfine and pytest-benchmark, which both sum up their own samples.

use super::row::Row;
use crate::{
    base::error::Result,
    formats::bench::{
        measurement::{Key, Measurement},
        statistics::Spread,
    },
};

pub fn hyperfine(rows: &[Row<'_>]) -> Result<Vec<Measurement>> {
    let mut found = Vec::new();
    for row in rows {
        let codes = row.get("exit_codes").map(|_| row.numbers("exit_codes")).transpose()?;
        if let Some(code) = codes.into_iter().flatten().find(|&code| code != 0.0) {
            return Err(row
                .refusal(format!("the benchmark failed: a run has the exit code {code}"))
                .old_hint("put that right, and run it again"));
        }
        let key = Key::of([row.text("command")?]);
        let runs = row.numbers("times").map_or(0, |times| times.len());
        let spread = row.number("stddev").ok().and_then(|deviation| Spread::of(deviation, runs as f64));
        found.push(Measurement::new(&row.place, &key, "mean", "s", (row.number("mean")?, spread)));
        found.extend(row.extras(&key, &["median", "min", "max", "user", "system"].map(|field| (field, "s"))));
    }
    Ok(found)
}

/// Its list of samples is optional, and often cut short, so the summary counts.
pub fn pytest(rows: &[Row<'_>]) -> Result<Vec<Measurement>> {
    let mut found = Vec::new();
    for row in rows {
        let (key, stats) =
            (Key::of([row.text("fullname")?]), Row { place: row.place.clone(), value: &row.value["stats"] });
        found.push(Measurement::new(
            &row.place,
            &key,
            "mean",
            "s",
            (stats.number("mean")?, stats.spread("stddev", "rounds")),
        ));
        found.extend(stats.extras(&key, &[("median", "s"), ("min", "s"), ("max", "s"), ("ops", "calls/s")]));
    }
    Ok(found)
}
