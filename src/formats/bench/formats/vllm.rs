//! The results of vLLM's benchmarks.

use super::row::Row;
use crate::{
    base::error::Result,
    formats::bench::measurement::{Key, Measurement, Part},
};

/// Attention benchmarks, gathered over several tensor-parallel sizes. The repeat check looks at means alone.
pub fn repeat_rows(rows: &[Row<'_>]) -> Result<Vec<Measurement>> {
    let read = |row: &Row<'_>| {
        row.check_no("error")?;
        let key = Key(vec![
            Part::Number("tp", row.integer("tensor_parallel_size")?),
            Part::Text(row.text("config.batch_spec")?),
        ]);
        Ok(Measurement::new(&row.place, &key, "mean_time", "s", (row.number("mean_time")?, None)))
    };
    rows.iter().map(read).collect()
}

pub fn attention(rows: &[Row<'_>]) -> Result<Vec<Measurement>> {
    let mut found = Vec::new();
    for row in rows {
        row.check_no("error")?;
        let key = Key::of([row.text("config.backend")?, row.text("config.batch_spec")?]);
        let mean = (row.number("mean_time")?, row.spread("std_time", "config.repeats"));
        found.push(Measurement::new(&row.place, &key, "mean_time", "s", mean));
        found.extend(row.extras(
            &key,
            &[("min_time", "s"), ("max_time", "s"), ("throughput_tokens_per_sec", "tokens/s")],
        ));
    }
    Ok(found)
}

pub fn serving(rows: &[Row<'_>]) -> Result<Vec<Measurement>> {
    let mut found = Vec::new();
    for row in rows {
        row.check_no("failed")?;
        if let (Ok(completed), Ok(sent)) = (row.number("completed"), row.number("num_prompts"))
            && completed < sent
        {
            return Err(
                row.refusal(format!("the benchmark failed: {completed} of {sent} requests completed"))
            );
        }
        let load = ["request_rate", "max_concurrency"]
            .into_iter()
            .filter_map(|name| Some(format!("{name}={}", row.number(name).ok()?)));
        let key = Key::of([row.text("model_id")?].into_iter().chain(load));
        found.push(Measurement::new(
            &row.place,
            &key,
            "output_throughput",
            "tokens/s",
            (row.number("output_throughput")?, None),
        ));
        found.extend(
            row.extras(&key, &[("request_throughput", "requests/s"), ("total_token_throughput", "tokens/s")]),
        );

        let fields = row.value.as_object().into_iter().flat_map(|fields| fields.keys());
        for metric in fields.filter(|field| field.ends_with("_ms") && !field.starts_with("std_")) {
            // A request is one sample, except of the time between tokens.
            let of_requests = metric.strip_prefix("mean_").filter(|&latency| latency != "itl_ms");
            let spread = of_requests.and_then(|latency| row.spread(&format!("std_{latency}"), "completed"));
            let latency = row
                .number(metric)
                .ok()
                .map(|value| Measurement::new(&row.place, &key, metric, "ms", (value, spread)));
            found.extend(latency.map(|latency| latency.usual(of_requests.is_some())));
        }
    }
    Ok(found)
}
