//! The `stagelog` command.

#![cfg_attr(feature = "fuzz", no_main)]

// libFuzzer has the entry point.
#[cfg(feature = "fuzz")]
use stagelog as _;

/// An audit and a server free on one thread what another has allocated, at which the system's allocator is slow.
#[cfg(not(feature = "fuzz"))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[cfg(not(feature = "fuzz"))]
fn main() -> std::process::ExitCode {
    stagelog::command_line()
}
