//! Says what a run would do, for `run --dry-run`.

use std::slice;

use ledger_schema::{StageName, StagePath};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Inspector, Pipeline, StageStanding, standing::never_ran};
use crate::{
    base::error::Result,
    stage::{RunOptions, Workspace},
    store::ledger::Ledger,
};

/// What a run would do with one stage.
#[derive(Serialize, JsonSchema)]
pub struct StageForecast {
    /// Its inputs that are not there and that no stage writes, so that it would fail. It is absent if there are none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing_inputs: Vec<StagePath>,
    /// The stage's name.
    pub name: StageName,
    /// Whether it would run.
    pub outcome: Forecast,
    /// Why it would run, or may.
    pub reasons: Vec<String>,
}

/// Whether a stage would run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Forecast {
    /// It would be skipped.
    UpToDate,
    /// It is stale, or forced.
    WouldRun,
    /// That depends on a stage that it needs, or on a run of it that has not ended.
    MayRun,
    /// It would be skipped, whether or not it is stale.
    Frozen,
}

impl Forecast {
    /// Returns the word for this forecast in reports.
    pub fn word(self) -> &'static str {
        match self {
            Self::UpToDate => "up-to-date",
            Self::WouldRun => "would-run",
            Self::MayRun => "may-run",
            Self::Frozen => "frozen",
        }
    }
}

impl Pipeline {
    /// Says what a run of the `selected` steps would do, and changes nothing. No ledger need exist.
    pub fn forecast(
        &self,
        selected: &[usize],
        ledger: Option<&Ledger>,
        workspace: &Workspace,
        run_options: &RunOptions,
    ) -> Result<Vec<StageForecast>> {
        let standings = match ledger {
            Some(ledger) => {
                let history = ledger.locked(|locked| locked.stages_named(self.names()))?;
                Inspector { workspace, ledger, run_options }.survey(slice::from_ref(self), &history, None)?
            }
            None => never_ran(slice::from_ref(self)),
        };
        let mut forecasts = Vec::new();
        for &step in selected {
            // The standings start with this pipeline's stages, in the order of its steps.
            let (name, standing) = &standings[step];
            let mut forecast = StageForecast::of(name.clone(), standing, run_options.forced.contains(name));
            if matches!(forecast.outcome, Forecast::WouldRun | Forecast::MayRun) {
                forecast.add_missing(self.missing_inputs(step, workspace));
            }
            forecasts.push(forecast);
        }
        Ok(forecasts)
    }
}

impl StageForecast {
    fn of(name: StageName, standing: &StageStanding, is_forced: bool) -> Self {
        let missing_inputs = Vec::new();
        if is_forced {
            return Self {
                missing_inputs,
                name,
                outcome: Forecast::WouldRun,
                reasons: vec!["it is forced".to_owned()],
            };
        }
        let outcome = match standing {
            StageStanding::UpToDate => Forecast::UpToDate,
            StageStanding::Stale(_) => Forecast::WouldRun,
            StageStanding::Running | StageStanding::Waiting(_) => Forecast::MayRun,
            StageStanding::Frozen(_) => Forecast::Frozen,
        };
        Self { missing_inputs, name, outcome, reasons: standing.reasons() }
    }

    fn add_missing(&mut self, inputs: Vec<StagePath>) {
        for path in &inputs {
            // An input that the last run had is among the reasons already.
            let reason = format!("input {path} is missing");
            if !self.reasons.contains(&reason) {
                self.reasons.push(reason);
            }
        }
        self.missing_inputs = inputs;
    }
}

#[cfg(test)]
mod tests {
    use stagelog_replay::freshness::Reason;

    use super::*;

    #[test]
    fn a_forecast_is_sure_only_of_a_stale_or_forced_stage() {
        let forecast =
            |standing, is_forced| StageForecast::of("a".parse().unwrap(), &standing, is_forced).outcome;
        assert_eq!(forecast(StageStanding::UpToDate, false), Forecast::UpToDate);
        assert_eq!(forecast(StageStanding::UpToDate, true), Forecast::WouldRun);
        assert_eq!(forecast(StageStanding::Stale(vec![Reason::NeverRan]), false), Forecast::WouldRun);
        assert_eq!(forecast(StageStanding::Waiting(Vec::new()), false), Forecast::MayRun);
        assert_eq!(forecast(StageStanding::Running, false), Forecast::MayRun);
    }
}
