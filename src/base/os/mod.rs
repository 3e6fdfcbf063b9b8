//! Thin layers over the operating system.

mod buffer;
pub mod files;
pub mod process;
pub mod signals;

use std::{sync::LazyLock, time::SystemTime};

use ledger_schema::Time;

pub use self::buffer::Buffer;

/// The present, by this host's clock.
pub fn now() -> Time {
    SystemTime::now().try_into().expect("the clock shows a date")
}

/// Bytes that nobody can predict.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// A variable's value. An empty one counts as not set.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The name of the user that this process runs as. `id` knows users that are in no local file.
pub fn user_name() -> Option<String> {
    let output =
        std::process::Command::new("id").arg("-un").output().ok().filter(|output| output.status.success());
    output
        .map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned())
        .or_else(|| variable("USER"))
}

/// The value of `name` in text with lines such as `name: value` or `name="value"`.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once([':', '=']));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().trim_matches('"'))
}

/// A field of this process's status, as Linux reports it.
pub fn own_status(name: &str) -> Option<String> {
    field(&std::fs::read_to_string("/proc/self/status").ok()?, name).map(str::to_owned)
}

/// This process's, as it was when it was first asked for.
pub fn umask() -> u32 {
    static UMASK: LazyLock<u32> = LazyLock::new(|| {
        own_status("Umask").and_then(|mask| u32::from_str_radix(&mask, 8).ok()).unwrap_or(0o022)
    });
    *UMASK
}
