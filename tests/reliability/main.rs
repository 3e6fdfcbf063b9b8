//! What a ledger survives: crashes, damage, forgery, bad input and the years.
//!
//! These are the quick forms. `scripts/reliability` runs the long ones, and `docs/reference/reliability.md` has their counts.

#[path = "../support/forge.rs"]
#[expect(dead_code, reason = "the command's tests use other parts of it")]
mod forge;
#[path = "../support/parts.rs"]
#[expect(dead_code, reason = "the command's tests use other parts of it")]
mod parts;
#[path = "../support/sandbox.rs"]
#[expect(dead_code, reason = "the command's tests use other parts of it")]
mod sandbox;

mod bad_input;
mod crashes;
mod damage;
mod disk;
mod effort;
mod forgery;
mod intercept;
mod model;
mod old_data;
mod scenario;
mod storm;
