//! What a kind of stage says about itself, as plain data.
//!
//! The pipeline reads a declaration to check and order its stages, the executor to find their inputs, and a
//! replay to judge them. Every field has a default that suits a stage which reads some files and writes one.

use ledger_schema::{
    StageName, StagePath,
    body::{Contract, Spec},
};

use super::{
    command_line::CommandLine,
    hooks::{FindInputs, Judge, Recheck, ReferredInputs},
};
use crate::base::error::Result;

/// What a stage reads, writes and needs. It borrows from the stage's settings.
#[derive(Default)]
pub struct Declaration<'a> {
    /// The paths in the settings that the stage reads. `Context::input` numbers them in this order.
    pub inputs: Vec<&'a str>,
    /// Patterns for more files that the stage reads, written as in a shell.
    pub patterns: Vec<&'a str>,
    /// A folder of which the stage reads only some files.
    pub search: Option<InputSearch<'a>>,
    /// Another stage that this one is about, and so must run after.
    pub follows: Option<&'a StageName>,

    /// How many paths the user must give as `out`.
    pub outputs: Outputs,
    /// How a replay compares an output for which the user gave no `compare`.
    pub contract: Contract,
    /// What the stage changes besides its outputs.
    pub also_writes: AlsoWrites,
    /// The stage may make its output a link. A link that stands there is then replaced, and not followed.
    pub makes_links: bool,
    /// The output says whether a check passed. An earlier one is removed before a run, so that a run which
    /// fails early cannot leave an old pass behind.
    pub gives_verdict: bool,

    /// The user's own command, if the stage runs one.
    pub command: Option<&'a CommandLine>,
    /// The stage starts other programs. Only such a stage can have a `timeout`, and a replay of someone else's
    /// needs consent.
    pub starts_programs: bool,
    /// The stage uses the built-in arithmetic, on the backend and device of the run.
    pub computes: bool,
    /// Whether the stage needs a GPU when its spec asks for none.
    pub gpu: GpuUse,
    /// What the stage does with the key `image`.
    pub image: ImageUse,
    /// Other stages can name this one as their `image`.
    pub gives_image: bool,

    /// Set this if the first input names more files to read, as an ONNX model names its weights.
    pub referred_inputs: Option<&'a dyn ReferredInputs>,
    /// Set this if the stage can be stale although its spec, inputs and outputs are unchanged.
    pub recheck: Option<&'a dyn Recheck>,
    /// Set this if a rerun can pass without repeating the outputs and events exactly.
    pub judge: Option<&'a dyn Judge>,
}

/// How many outputs a kind has.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Outputs {
    Any,
    #[default]
    One,
    OneOrMore,
    /// The stage writes no file. Its events are its result.
    None,
    /// One folder, which the stage itself keeps or replaces. The executor does not move it aside first.
    Candidate,
}

/// What a kind does with an image.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ImageUse {
    #[default]
    None,
    Optional,
    Required,
    /// The stage builds on the image, with no network and no GPU.
    Base,
}

/// When a kind needs a GPU.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum GpuUse {
    #[default]
    Never,
    /// The stage needs one if `--device` names one.
    WithDevice,
    Always,
}

/// A folder, which may lie outside the project, and the way to find the files in it that a stage reads.
pub struct InputSearch<'a> {
    pub folder: &'a str,
    pub finder: &'a dyn FindInputs,
}

/// Places that a stage changes and that are not outputs: they are not stored, and its events describe them.
#[derive(Default)]
pub enum AlsoWrites {
    #[default]
    Nothing,
    /// One path, from the stage's folder. It may lie outside the project.
    Path(String),
    /// A file beside each output, with the output's name and this suffix.
    BesideOutputs { suffix: &'static str },
}

impl AlsoWrites {
    /// Returns these places for the stage that `spec` describes.
    pub fn paths(&self, spec: &Spec) -> Result<Vec<StagePath>> {
        let mut paths = Vec::new();
        match self {
            Self::Nothing => {}
            Self::Path(path) => paths.push(spec.folder.join(path)?),
            Self::BesideOutputs { suffix } => {
                for output in &spec.outputs {
                    paths.push(format!("{}{suffix}", output.path).parse()?);
                }
            }
        }
        Ok(paths)
    }
}
