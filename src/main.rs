//! The `stagelog` command.

#![cfg_attr(feature = "fuzz", no_main)]

// libFuzzer has the entry point.
#[cfg(feature = "fuzz")]
use stagelog as _;

#[cfg(not(feature = "fuzz"))]
fn main() -> std::process::ExitCode {
    stagelog::command_line()
}
