//! The `stagelog` command.

fn main() {}
