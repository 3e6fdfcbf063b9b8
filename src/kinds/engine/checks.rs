//! Runs a candidate's contract check and its smoke run, and records each. Either may be a command of the user's.

use ledger_schema::{
    Digest, StagePath,
    body::{Check, EngineChecked},
};

use super::{
    EngineCheckError,
    builder::{EngineBuilder, Observed},
    candidate::ServingProfile,
    contract,
};
use crate::{
    base::error::{ErrorKind, Result},
    formats::tensors::TensorFile,
    host::runners::namespace::Mount,
    stage::{Context, InImage, command_line::CommandLine},
};

/// Where the container of the user's check has the probes.
const PROBES: &str = "/stagelog/probes.safetensors";

/// A candidate that is in its place, and waits to be checked.
pub struct CandidateChecks<'a> {
    pub builder: &'a EngineBuilder<'a>,
    pub profile: &'a ServingProfile,
    pub path: &'a StagePath,
    /// The engine's hash.
    pub engine: Digest,
    /// The digest of the whole candidate.
    pub folder: Digest,
    /// What the engine showed for the probes. A failure to run it fails only the built-in checks.
    pub observed: Result<Observed>,
    /// The source model's outputs for the probes, unless the smoke run is the user's.
    pub expected: Option<TensorFile>,
}

impl CandidateChecks<'_> {
    pub fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let settings = self.builder.settings;
        self.run_one(Check::Contract, settings.contract_check.as_ref(), context)?;
        self.run_one(Check::Smoke, settings.smoke_check.as_ref(), context)
    }

    /// Runs one check and reports it. A pass is durable when this returns.
    fn run_one(&self, check: Check, command: Option<&CommandLine>, context: &mut Context<'_>) -> Result<()> {
        let mut event = EngineChecked::builder()
            .engine(self.engine)
            .candidate(self.path.clone())
            .folder(self.folder)
            .check(check)
            .passed(false)
            .build();
        match command {
            Some(command) => self.run_command(command, &mut event, context)?,
            None => self.run_built_in(&mut event),
        }
        if check == Check::Smoke {
            self.store_evidence(&mut event, context)?;
        }
        event.passed = event.problems.is_empty();

        let problems = event.problems.clone();
        context.emit(event);
        if !problems.is_empty() {
            return Err(EngineCheckError::Failed {
                candidate: self.path.clone(),
                check,
                problems,
                is_users_command: command.is_some(),
                is_batched: self.profile.batched,
            }
            .into());
        }
        context.commit()
    }

    /// Puts into `event` what the built-in check of its kind finds.
    fn run_built_in(&self, event: &mut EngineChecked) {
        match &self.observed {
            Err(error) => event.problems = vec![error.to_string()],
            Ok(observed) if event.check == Check::Contract => {
                event.problems = contract::problems(self.profile, observed);
            }
            Ok(observed) => {
                let expected =
                    self.expected.as_ref().expect("there is a reference unless there is a command");
                let tolerance = self.builder.settings.tolerance();
                let deviation = tolerance.compare(expected, &observed.largest.results);
                event.problems = deviation.problems;
                event.largest_difference = Some(deviation.largest_difference);
                event.rtol = Some(tolerance.rtol);
                event.atol = Some(tolerance.atol);
            }
        }
    }

    /// Runs the user's own check in the image, and puts its log and its failure into `event`.
    fn run_command(
        &self,
        command: &CommandLine,
        event: &mut EngineChecked,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let candidate = context.inside(self.path);
        let mut variables = vec![
            format!("STAGELOG_CANDIDATE={candidate}"),
            format!("STAGELOG_ENGINE={candidate}/{}", self.profile.backend.file()),
            format!("STAGELOG_MODEL={}", context.inside(&context.input(0)?.scan.artifact.path)),
            format!("STAGELOG_PROBES={PROBES}"),
            format!("STAGELOG_BATCH={}", self.profile.batch),
        ];
        if self.builder.turns_tf32_off {
            variables.push(format!("{}={}", super::tf32::VARIABLE, super::tf32::OFF));
        }

        let mounts = vec![
            Mount { source: context.locate(self.path), target: candidate.into(), read_only: true },
            Mount { source: self.builder.probes_file(), target: PROBES.into(), read_only: true },
        ];
        let in_image =
            InImage { argv: command.argv(), folder: None, mounts, variables, gpus: &self.builder.gpus };
        let (ran, log) = context.logged(|context| context.run_in_image(in_image))?;
        context.check_running()?;
        event.log = Some(context.store(&log)?);

        if let Err(error) = ran {
            // Whenever this host is at fault, the check did not fail: it did not happen.
            if error.kind() == ErrorKind::Unavailable {
                return Err(error);
            }
            event.problems = vec![error.to_string()];
        }
        Ok(())
    }

    /// Stores the tensors of the smoke run, by which a replay judges a rebuilt engine.
    fn store_evidence(&self, event: &mut EngineChecked, context: &Context<'_>) -> Result<()> {
        event.probes = Some(context.store(&self.builder.probes.largest.to_bytes())?);
        if let Some(expected) = &self.expected {
            event.expected = Some(context.store(&expected.to_bytes())?);
        }
        if let Ok(observed) = &self.observed {
            event.results = Some(context.store(&observed.largest.results.to_bytes())?);
            event.providers = observed.largest.providers.clone();
        }
        Ok(())
    }
}
