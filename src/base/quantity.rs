//! Sizes, times and other settings with a unit, as users write them in files and flags.

use std::time::Duration;

use ledger_schema::body::Gpus;

/// A number of seconds, or a duration such as `90s` or `2h 30m`.
pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let timeout = seconds.or_else(|| humantime::parse_duration(text).ok());
    let sensible = Duration::from_millis(1)..Duration::from_secs(1 << 32);
    timeout
        .filter(|timeout| sensible.contains(timeout))
        .ok_or_else(|| format!("{text:?} is not a timeout such as 90s or 2h"))
}

/// Like [`parse_timeout`], or 0.
pub fn parse_wait(text: &str) -> Result<Duration, String> {
    if matches!(text, "0" | "0s") { Ok(Duration::ZERO) } else { parse_timeout(text) }
}

/// Milliseconds. Slurm takes a bare number for minutes, and `timeout` for seconds, so it needs a unit.
pub fn parse_job_time(text: &str) -> Result<u64, String> {
    let time = parse_timeout(text).ok().filter(|_| text.contains(char::is_alphabetic));
    time.map(|time| time.as_millis() as u64)
        .ok_or_else(|| format!("{text:?} is not a time such as 90m or 2h"))
}

/// Bytes. `GB` is 10^9 and `GiB` is 2^30, and so is a bare `g`, as in Docker and Slurm.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let parse = || {
        let (number, unit) =
            text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(text.trim().len()));
        let unit = unit.to_ascii_lowercase();
        let power = |prefix| "kmgtp".find(prefix).map(|position| position as i32 + 1);
        let scale = match unit.as_bytes() {
            [] | [b'b'] => 1.0,
            [prefix] | [prefix, b'i'] | [prefix, b'i', b'b'] => 1024_f64.powi(power(char::from(*prefix))?),
            [prefix, b'b'] => 1000_f64.powi(power(char::from(*prefix))?),
            _ => return None,
        };
        Some(number.trim().replace('_', "").parse::<f64>().ok()? * scale)
            .filter(|bytes| (0.0..2_f64.powi(53)).contains(bytes))
    };
    parse()
        .map(|bytes| bytes.round() as u64)
        .ok_or_else(|| format!("{text:?} is not a size such as 2 GiB or 500 MB"))
}

/// A small number with no unit was surely not meant as bytes.
pub fn parse_free_disk(text: &str) -> Result<u64, String> {
    let is_meant = |&bytes: &u64| bytes >= 1 << 20 || text.contains(char::is_alphabetic);
    Some(parse_size(text)?)
        .filter(is_meant)
        .ok_or_else(|| format!("{text} needs a unit, as in \"{text} GiB\""))
}

/// A limit on memory. Docker takes none below 6 MiB.
pub fn parse_memory(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|&bytes| bytes >= 6 << 20)
        .ok_or_else(|| format!("{text} is under 6 MiB of memory; give a unit, as in \"2 GiB\""))
}

pub fn parse_cpus(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|cpus| (0.01..=10_000.0).contains(cpus))
        .ok_or_else(|| format!("{text:?} is not a number of cores"))
}

/// `all`, or a count.
pub fn parse_gpus(text: &str) -> Result<Gpus, String> {
    let count = text.parse().map(Gpus::Count).ok();
    count
        .or((text == "all").then_some(Gpus::All))
        .ok_or_else(|| format!("{text:?} is not a count of GPUs, or `all`"))
}

/// Octal, with or without `0o`.
pub fn parse_umask(text: &str) -> Result<u32, String> {
    let umask = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|&umask| umask <= 0o077);
    umask.ok_or_else(|| format!("{text:?} is not a umask such as \"022\" that leaves the owner's rights"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_their_usual_units() {
        for (text, bytes) in
            [("2 GiB", 2 << 30), ("2g", 2 << 30), ("1.5Mi", 3 << 19), ("2GB", 2_000_000_000), ("1_024", 1024)]
        {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "GiB", "-1 GB", "1,5 GB", "2 gigs", "inf", "1e3"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
