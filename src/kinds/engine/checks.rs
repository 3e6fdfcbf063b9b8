//! The contract check and the smoke run.

use ledger_schema::{
    Digest, StagePath,
    body::{Check, EngineChecked},
};

use super::{
    backend::{Builder, Observed},
    candidate::Profile,
};
use crate::{
    base::{
        error::{Error, Exit, Result},
        text,
    },
    formats::{
        signature::{ANY, Port, Signature},
        tensors,
        tensors::TensorFile,
    },
    host::runners::namespace::Mount,
    stage::{Context, InImage, command_line::CommandLine},
};

const PROBES: &str = "/stagelog/probes.safetensors";

/// A number passes if it is within `atol + rtol × |expected|`.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub rtol: f64,
    pub atol: f64,
}

/// A candidate that is in its place, and waits to be checked.
pub struct Checks<'a> {
    pub builder: &'a Builder<'a>,
    pub profile: &'a Profile,
    pub path: &'a StagePath,
    pub engine: Digest,
    pub folder: Digest,
    pub observed: Result<Observed>,
    /// Absent if the smoke run is the user's.
    pub expected: Option<TensorFile>,
}

impl Checks<'_> {
    pub fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let settings = self.builder.engine;
        for (check, command) in
            [(Check::Contract, &settings.contract_check), (Check::Smoke, &settings.smoke_check)]
        {
            let mut event = EngineChecked::builder()
                .engine(self.engine)
                .candidate(self.path.clone())
                .folder(self.folder)
                .check(check)
                .passed(false)
                .build();
            event.problems = match (command, &self.observed) {
                (Some(command), _) => self.command(command, &mut event, context)?,
                (None, Err(error)) => vec![error.message.clone()],
                (None, Ok(observed)) if check == Check::Contract => contract(self.profile, observed),
                (None, Ok(observed)) => {
                    let expected =
                        self.expected.as_ref().expect("there is a reference unless there is a command");
                    let (problems, largest) =
                        compare(expected, &observed.largest.results, settings.tolerance());
                    let Tolerance { rtol, atol } = settings.tolerance();
                    (event.largest_difference, event.rtol, event.atol) =
                        (Some(largest), Some(rtol), Some(atol));
                    problems
                }
            };
            if check == Check::Smoke {
                let store = |tensors: &TensorFile| context.store(&tensors.to_bytes());
                event.probes = Some(store(&self.builder.probes.tensors)?);
                event.expected = self.expected.as_ref().map(store).transpose()?;
                event.results = self
                    .observed
                    .as_ref()
                    .ok()
                    .map(|observed| store(&observed.largest.results))
                    .transpose()?;
                event.providers =
                    self.observed.iter().flat_map(|observed| observed.largest.providers.clone()).collect();
            }
            event.passed = event.problems.is_empty();
            let problems = event.problems.join("; ");
            context.emit(event);
            if !problems.is_empty() {
                let cure = match command {
                    Some(_) => "the command has only the files that `in` declares; ",
                    None if check == Check::Contract && self.profile.batched => {
                        "if not every first axis is the batch, set `batching = false`; "
                    }
                    None => "",
                };
                return Err(Error::failed(format!("{} failed its {check}: {problems}", self.path)).old_hint(
                    format!(
                        "{cure}it stays there, and is checked again without a build unless you pass --force"
                    ),
                ));
            }
            context.commit()?;
        }
        Ok(())
    }

    /// Runs the user's own check in the image.
    fn command(
        &self,
        command: &CommandLine,
        event: &mut EngineChecked,
        context: &mut Context<'_>,
    ) -> Result<Vec<String>> {
        let candidate = context.inside(self.path);
        let variables = vec![
            format!("STAGELOG_CANDIDATE={candidate}"),
            format!("STAGELOG_ENGINE={candidate}/{}", self.profile.backend.file()),
            format!("STAGELOG_MODEL={}", context.inside(&context.input(0)?.scan.artifact.path)),
            format!("STAGELOG_PROBES={PROBES}"),
            format!("STAGELOG_BATCH={}", self.profile.batch),
        ];
        let mounts = [(context.locate(self.path), candidate.as_str()), (self.builder.probes_file(), PROBES)];
        let mounts =
            mounts.map(|(source, target)| Mount { source, target: target.into(), read_only: true }).into();
        let in_image =
            InImage { argv: command.argv(), folder: None, mounts, variables, gpus: &self.builder.gpus };
        let (ran, log) = context.logged(|context| context.run_in_image(in_image))?;
        context.check_running()?;
        event.log = Some(context.store(&log)?);
        match ran {
            // The check did not fail. It did not happen.
            Err(error) if error.exit == Exit::Unavailable => Err(error),
            ran => Ok(Vec::from_iter(ran.err().map(|error| error.message))),
        }
    }
}

fn contract(profile: &Profile, Observed { largest, smallest }: &Observed) -> Vec<String> {
    let signature = &largest.signature;
    let mut problems = Vec::new();
    for (side, promised, built) in [
        ("input", &profile.signature.inputs, &signature.inputs),
        ("output", &profile.signature.outputs, &signature.outputs),
    ] {
        let extra = built.iter().filter(|built| Port::find(promised, &built.name).is_none());
        problems.extend(extra.map(|extra| format!("it has an {side} {} that its profile lacks", extra.name)));
        problems.extend(promised.iter().filter_map(|port| match Port::find(built, &port.name) {
            None => Some(format!("it lacks the {side} {}", port.name)),
            Some(built) if built.fits(port) && (!profile.batched || built.dims[0] == ANY) => None,
            Some(built) => Some(format!("its {side} {} is {built}, where its profile has {port}", port.name)),
        }));
    }
    let largest = Signature::of(&TensorFile::default(), &largest.results);
    for (batch, run) in [(profile.batch.get(), &largest), (1, smallest)] {
        if !problems.is_empty() {
            break;
        }
        for port in &profile.signature.outputs {
            let mut at_batch = port.clone();
            if profile.batched {
                at_batch.dims[0] = batch.into();
            }
            let found = Port::find(&run.outputs, &port.name);
            if !found.is_some_and(|found| found.fits(&at_batch)) {
                let found = found.map_or("nothing".to_owned(), Port::to_string);
                problems.push(format!(
                    "at batch {batch}, it gives {found} as {}, where its profile has {at_batch}",
                    port.name
                ));
            }
        }
    }
    problems
}

/// What keeps `found` from passing for `expected`, and the largest finite difference. Integers must be
/// equal. NaN never passes: it would hide whatever it came from.
pub fn compare(
    expected: &TensorFile,
    found: &TensorFile,
    Tolerance { rtol, atol }: Tolerance,
) -> (Vec<String>, f64) {
    let (mut problems, mut largest) = (Vec::new(), 0_f64);
    for (name, expected) in expected.iter() {
        let Some(found) =
            found.get(name).ok().filter(|found| Port::of(name, found) == Port::of(name, expected))
        else {
            problems.push(format!("it gives no {name} as {}", Port::of(name, expected)));
            continue;
        };
        let mut misses = Vec::new();
        for (at, ((want, want_bytes), (got, got_bytes))) in expected.values().zip(found.values()).enumerate()
        {
            let difference = (want - got).abs();
            largest = if difference.is_finite() { largest.max(difference) } else { largest };
            let is_close = tensors::is_float(expected.dtype())
                && difference.is_finite()
                && difference <= atol + rtol * want.abs();
            if !is_close && (want_bytes != got_bytes || got.is_nan()) {
                misses.push((at, want, got));
            }
        }
        if let Some((at, want, got)) = misses.first() {
            let count = text::count(misses.len(), "value");
            problems.push(format!(
                "{name} is off in {count}: value {at} is {got}, not {want} (rtol {rtol}, atol {atol})"
            ));
        }
    }
    (problems, largest)
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;
    use crate::formats::tensors::Tensor;

    fn passes(dtype: Dtype, expected: f64, found: f64) -> bool {
        let [expected, found] = [expected, found].map(|value| {
            let mut file = TensorFile::default();
            file.insert("y", Tensor::cast(dtype, &[1], [value]));
            file
        });
        compare(&expected, &found, Tolerance { rtol: 0.01, atol: 0.5 }).0.is_empty()
    }

    #[test]
    fn floats_have_a_tolerance_and_integers_and_nan_have_none() {
        for dtype in [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64] {
            assert!(passes(dtype, 100.0, 101.5) && !passes(dtype, 100.0, 102.0));
            assert!(passes(dtype, f64::INFINITY, f64::INFINITY) && !passes(dtype, f64::INFINITY, 1.0));
            assert!(!passes(dtype, f64::NAN, f64::NAN) && !passes(dtype, 1.0, f64::NAN));
        }
        assert!(passes(Dtype::I64, -100.0, -100.0) && !passes(Dtype::I64, 100.0, 101.0));
    }
}
