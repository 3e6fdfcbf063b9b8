//! Which of the keys that all stages share make sense for a kind.

use ledger_schema::body::Contract;

#[derive(Default)]
pub struct Traits {
    pub outputs: Outputs,
    /// Of an output that declares none.
    pub contract: Contract,
    pub image: Need,
    /// Other stages can name it as their `image`.
    pub gives_image: bool,
    /// Only a program can be ended at a timeout.
    pub starts_programs: bool,
    /// It uses the built-in arithmetic, on the backend and device of the run.
    pub computes: bool,
    /// It may make its output a link. One that stands there is so replaced, and not followed.
    pub makes_links: bool,
    /// Its output says whether a check passed, so an earlier one is taken away when it is due to run.
    pub gives_verdict: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Outputs {
    Any,
    #[default]
    One,
    OneOrMore,
    /// Its events are its result.
    None,
    /// One folder, which the stage itself keeps or replaces.
    Candidate,
}

/// What a kind does with an image.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Need {
    #[default]
    None,
    Optional,
    Required,
    /// It builds on one, with no network and no GPU.
    Base,
}
