//! Thin layers over the operating system.

mod buffer;
pub mod files;
pub mod process;
pub mod signals;
pub mod sockets;

use std::{fs, process::Command, sync::LazyLock, time::SystemTime};

use ledger_schema::Time;

pub use self::buffer::Buffer;

/// Returns the present time, by this host's clock.
pub fn now() -> Time {
    SystemTime::now().try_into().expect("the clock shows a date")
}

/// Returns bytes that nobody can predict.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// Returns the value of an environment variable. An empty one counts as not set.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns the name of the user that this process runs as.
pub fn user_name() -> Option<String> {
    // `id` also knows the users that are in no local file, as on a cluster.
    match Command::new("id").arg("-un").output() {
        Ok(output) if output.status.success() => {
            Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
        }
        _ => variable("USER"),
    }
}

/// Finds the value of `name` in text with lines such as `name: value` or `name="value"`.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    for line in text.lines() {
        if let Some((key, value)) = line.split_once([':', '='])
            && key.trim() == name
        {
            return Some(value.trim().trim_matches('"'));
        }
    }
    None
}

/// Returns a field of this process's status, as Linux reports it.
pub fn own_status(name: &str) -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    field(&status, name).map(str::to_owned)
}

/// Returns this process's umask, as it was when it was first asked for.
pub fn umask() -> u32 {
    const USUAL: u32 = 0o022;
    // The system call can read the umask only by changing it, which other threads would feel.
    static UMASK: LazyLock<u32> = LazyLock::new(|| match own_status("Umask") {
        Some(octal) => u32::from_str_radix(&octal, 8).unwrap_or(USUAL),
        None => USUAL,
    });
    *UMASK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_by_its_whole_name_in_either_style() {
        let text = "VmHWM:\t 12 kB\nPRETTY_NAME=\"Debian: 13\"\n";
        assert_eq!(field(text, "VmHWM"), Some("12 kB"));
        assert_eq!(field(text, "PRETTY_NAME"), Some("Debian: 13"));
        assert_eq!(field(text, "NAME"), None);
    }
}
