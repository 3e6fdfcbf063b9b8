//! trtexec's `--exportTimes`, and the CSV of Triton's perf_analyzer.

use super::row::Row;
use crate::{
    base::error::Result,
    formats::{
        bench::{
            measurement::{Key, Measurement},
            statistics,
        },
        loaded_file::LoadedFile,
        sheet,
        sheet::Sheet,
    },
};

const THROUGHPUT: &str = "Inferences/Second";

/// Each row is one inference.
pub fn trtexec(rows: &[Row<'_>]) -> Result<Vec<Measurement>> {
    let (mut found, key) = (Vec::new(), Key::of(["inference"]));
    for metric in ["latencyMs", "computeMs", "h2dMs", "d2hMs"] {
        let Some(first) = rows.iter().find(|row| row.get(metric).is_some()) else { continue };
        let samples = rows.iter().map(|row| row.sample(metric)).collect::<Result<Vec<_>>>()?;
        found.push(
            Measurement::new(&first.place, &key, metric, "ms", statistics::summarize(&samples))
                .usual(metric == "latencyMs"),
        );
    }
    Ok(found)
}

/// `None` if it is not such a file.
pub fn perf_analyzer(file: &LoadedFile) -> Result<Option<Vec<Measurement>>> {
    let Some(sheet) = Sheet::read(file, THROUGHPUT)? else { return Ok(None) };
    let load = sheet.find("Request Rate").map_or_else(|| sheet.column("Concurrency"), Ok)?;
    let throughput = sheet.column(THROUGHPUT)?;
    let mut found = Vec::new();
    for row in &sheet.rows {
        sheet.check_width(row)?;
        let place = sheet.place(row);
        let number = |column: usize| {
            sheet::number(&sheet.header[column], row.cell(column)).map_err(|error| error.at(&place))
        };
        let key = Key::of([format!("{}={}", sheet.header[load].to_lowercase(), number(load)?)]);
        found.push(Measurement::new(&place, &key, THROUGHPUT, "inferences/s", (number(throughput)?, None)));
        for (column, metric) in sheet.header.iter().enumerate() {
            let name = metric.to_lowercase();
            let is_latency = name.ends_with(" latency");
            if is_latency || ["client ", "server ", "network+"].iter().any(|part| name.starts_with(part)) {
                let is_usual = is_latency && name.starts_with('p');
                found.push(
                    Measurement::new(&place, &key, metric, "us", (number(column)?, None)).usual(is_usual),
                );
            }
        }
    }
    Ok(Some(found))
}
