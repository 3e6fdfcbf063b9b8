//! Reads sizes, times and other settings with a unit, as users write them in files and flags.
//!
//! An error speaks of the text alone. The caller, which is clap or the reader of the
//! pipeline file, adds the flag or the key.

use std::time::Duration;

use ledger_schema::body::Gpus;

use super::error::{ErrorKind, Fact};

/// A text is not the quantity that it should be. Each variant is named after that quantity.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum QuantityError {
    #[error("{text:?} is not a timeout such as 90s or 2h")]
    Timeout { text: String },
    #[error("{text:?} is not a time such as 90m or 2h")]
    JobTime { text: String },
    #[error("{text:?} is not a size such as 2 GiB or 500 MB")]
    Size { text: String },
    #[error("{text} needs a unit, as in \"{text} GiB\"")]
    DiskUnit { text: String },
    #[error("{text} is under 6 MiB of memory; give a unit, as in \"2 GiB\"")]
    Memory { text: String },
    #[error("{text:?} is not a number of cores")]
    Cores { text: String },
    #[error("{text:?} is not a count of GPUs, or `all`")]
    Gpus { text: String },
    #[error("{text:?} is not a umask such as \"022\" that leaves the owner's rights")]
    Umask { text: String },
}

impl Fact for QuantityError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Reads a number of seconds, or a duration such as `90s` or `2h 30m`.
pub fn parse_timeout(text: &str) -> Result<Duration, QuantityError> {
    let sensible = Duration::from_millis(1)..Duration::from_secs(1 << 32);
    match duration(text) {
        Some(timeout) if sensible.contains(&timeout) => Ok(timeout),
        _ => Err(QuantityError::Timeout { text: text.into() }),
    }
}

fn duration(text: &str) -> Option<Duration> {
    if let Ok(seconds) = text.parse()
        && let Ok(duration) = Duration::try_from_secs_f64(seconds)
    {
        return Some(duration);
    }
    humantime::parse_duration(text).ok()
}

/// Reads how long to wait. It is written like a timeout, but may be 0.
pub fn parse_wait(text: &str) -> Result<Duration, QuantityError> {
    if matches!(text, "0" | "0s") { Ok(Duration::ZERO) } else { parse_timeout(text) }
}

/// Reads a job's time limit, in milliseconds. It needs a unit, because Slurm takes a bare number for minutes and
/// a stage's `timeout` takes it for seconds.
pub fn parse_job_time(text: &str) -> Result<u64, QuantityError> {
    match parse_timeout(text) {
        Ok(time) if has_unit(text) => Ok(time.as_millis() as u64),
        _ => Err(QuantityError::JobTime { text: text.into() }),
    }
}

fn has_unit(text: &str) -> bool {
    text.contains(char::is_alphabetic)
}

/// Reads a size, in bytes. `GB` is 10^9 and `GiB` is 2^30, and so is a bare `g`, as in Docker and Slurm.
pub fn parse_size(text: &str) -> Result<u64, QuantityError> {
    // Past 2^53, a double does not hold every whole number.
    let exact = 0.0..2_f64.powi(53);
    match size_in_bytes(text.trim()) {
        Some(bytes) if exact.contains(&bytes) => Ok(bytes.round() as u64),
        _ => Err(QuantityError::Size { text: text.into() }),
    }
}

fn size_in_bytes(text: &str) -> Option<f64> {
    let unit_start = text.find(char::is_alphabetic).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    let number: f64 = number.trim().replace('_', "").parse().ok()?;
    let bytes_per_unit = match *unit.to_ascii_lowercase().as_bytes() {
        [] | [b'b'] => 1.0,
        [prefix] | [prefix, b'i'] | [prefix, b'i', b'b'] => 1024_f64.powi(power_of(prefix)?),
        [prefix, b'b'] => 1000_f64.powi(power_of(prefix)?),
        _ => return None,
    };
    Some(number * bytes_per_unit)
}

fn power_of(prefix: u8) -> Option<i32> {
    match prefix {
        b'k' => Some(1),
        b'm' => Some(2),
        b'g' => Some(3),
        b't' => Some(4),
        b'p' => Some(5),
        _ => None,
    }
}

/// Reads how much of a disk must be free. A small number with no unit is refused, since it was surely not meant
/// as bytes.
pub fn parse_free_disk(text: &str) -> Result<u64, QuantityError> {
    let bytes = parse_size(text)?;
    if bytes < (1 << 20) && !has_unit(text) {
        return Err(QuantityError::DiskUnit { text: text.into() });
    }
    Ok(bytes)
}

/// Reads a limit on memory. Docker takes none below 6 MiB.
pub fn parse_memory(text: &str) -> Result<u64, QuantityError> {
    let bytes = parse_size(text)?;
    if bytes < (6 << 20) {
        return Err(QuantityError::Memory { text: text.into() });
    }
    Ok(bytes)
}

/// Reads a number of cores, which need not be whole.
pub fn parse_cpus(text: &str) -> Result<f64, QuantityError> {
    match text.parse() {
        Ok(cpus) if (0.01..=10_000.0).contains(&cpus) => Ok(cpus),
        _ => Err(QuantityError::Cores { text: text.into() }),
    }
}

/// Reads `all`, or a count of GPUs.
pub fn parse_gpus(text: &str) -> Result<Gpus, QuantityError> {
    if text == "all" {
        return Ok(Gpus::All);
    }
    match text.parse() {
        Ok(count) => Ok(Gpus::Count(count)),
        Err(_) => Err(QuantityError::Gpus { text: text.into() }),
    }
}

/// Reads a umask in octal, with or without `0o`.
pub fn parse_umask(text: &str) -> Result<u32, QuantityError> {
    match u32::from_str_radix(text.trim_start_matches("0o"), 8) {
        Ok(umask) if umask <= 0o077 => Ok(umask),
        _ => Err(QuantityError::Umask { text: text.into() }),
    }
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

    #[test]
    fn a_wait_may_be_zero_but_a_timeout_may_not() {
        assert_eq!(parse_timeout("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_timeout("2h 30m"), Ok(Duration::from_secs(9000)));
        assert!(parse_timeout("0").is_err());
        assert_eq!(parse_wait("0"), Ok(Duration::ZERO));
        assert!(parse_wait("-1").is_err());
    }

    #[test]
    fn a_number_that_could_be_misread_needs_a_unit() {
        assert_eq!(parse_job_time("90m"), Ok(5_400_000));
        assert!(parse_job_time("90").is_err());
        assert_eq!(parse_free_disk("20 B"), Ok(20));
        assert!(parse_free_disk("20").is_err());
        assert!(parse_memory("512").is_err());
    }

    #[test]
    fn a_umask_must_leave_the_owner_all_rights() {
        assert_eq!(parse_umask("0o027"), Ok(0o027));
        assert!(parse_umask("177").is_err());
    }
}
