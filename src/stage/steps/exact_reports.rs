//! Reads what the hook says about exact arithmetic: where it has computed, and what it has refused.

use std::collections::BTreeSet;

use ledger_schema::body::ExactRun;
use serde::Deserialize;

use super::{Channel, StepError};
use crate::{
    base::{error::Result, text},
    store::objects::Secrets,
};

const FILE: &str = "exact.jsonl";
/// What the hook says is signed, and an event must stay small.
const LONGEST_TEXT_CHARS: usize = 1000;
const MOST_GPU_NAMES: usize = 4;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ExactLine {
    Computed { gpu: Option<String>, sees_gpu: bool },
    Refused(String),
}

/// What all processes of one command have reported so far.
#[derive(Clone, Default)]
pub struct ExactReports {
    has_computed: bool,
    gpus: BTreeSet<String>,
    sees_gpu: bool,
    /// The first refusal, with secrets masked. It names the operator and the program's line.
    pub refusal: Option<String>,
}

impl ExactReports {
    /// Adds the lines that the channel has gained.
    pub fn take(&mut self, channel: &mut Channel, secrets: &Secrets) -> Result<()> {
        let fit_to_sign = |text: &str| secrets.masked(text).chars().take(LONGEST_TEXT_CHARS).collect();
        for line in channel.new_lines(FILE)? {
            match serde_json::from_slice(&line) {
                Ok(ExactLine::Computed { gpu, sees_gpu }) => {
                    self.has_computed = true;
                    self.sees_gpu |= sees_gpu;
                    self.gpus.extend(gpu.as_deref().map(fit_to_sign));
                }
                Ok(ExactLine::Refused(message)) => {
                    self.refusal.get_or_insert(fit_to_sign(&message));
                }
                // The line may have been a refusal, so it cannot be passed over.
                Err(error) => {
                    return Err(StepError::BadReport { file: FILE.into(), why: error.to_string() }.into());
                }
            }
        }
        if let Some(command) = &channel.unhooked {
            self.refusal.get_or_insert(fit_to_sign(&format!(
                "exact arithmetic does not cover a Python that starts with -I, -E or -S, or with a PYTHONPATH that \
                 lacks the stage's own: {command}"
            )));
        }
        Ok(())
    }

    /// Fails if anything was refused, even if the program has caught the exception.
    pub fn check(&self) -> Result<()> {
        match &self.refusal {
            Some(message) => Err(StepError::NotExact { message: message.clone() }.into()),
            None => Ok(()),
        }
    }

    pub fn has_computed(&self) -> bool {
        self.has_computed
    }

    /// Says where the arithmetic has computed, or returns `None` if it has not.
    pub fn run(&self, placed: bool) -> Option<ExactRun> {
        if !self.has_computed {
            return None;
        }
        // A training on a GPU computes on the CPU too, as when it makes its first weights.
        let gpus = Vec::from_iter(&self.gpus);
        let device =
            if gpus.is_empty() { ExactRun::CPU.to_owned() } else { text::some_of(&gpus, MOST_GPU_NAMES) };
        Some(ExactRun::builder().device(device).sees_gpu(self.sees_gpu).placed(placed).build())
    }
}
