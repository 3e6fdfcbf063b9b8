//! What is kept of a stage that has started, and has neither finished nor failed.
//!
//! Each of its reports has a key of its own, so that one more costs the same however many there are.

use ledger_schema::{RunId, StageName, body::StageStarted};

use crate::{
    Logged, Store, StoreError,
    history::Report,
    store::{Space, Table},
};

/// The start of each running stage, by its run's id and its name.
const STARTS: Table<StageStarted> = Table::new(Space::Pending);
/// Each report of a running stage with the index of its event, by the key of that stage, a NUL and the index.
const REPORTS: Table<(u64, Report)> = Table::new(Space::PendingReports);

/// One stage in one run, which may or may not have started.
pub(crate) struct RunningStage<'a> {
    pub run: RunId,
    pub name: &'a StageName,
}

/// All that a running stage has signed since its latest start.
pub(crate) struct PendingRun {
    pub started: StageStarted,
    pub reports: Vec<Report>,
}

impl RunningStage<'_> {
    fn key(&self) -> [&[u8]; 2] {
        [self.run.as_bytes(), self.name.as_str().as_bytes()]
    }

    pub fn start(&self, store: &mut impl Store, started: &StageStarted) {
        STARTS.put(store, &self.key(), started);
    }

    pub fn has_started(&self, store: &impl Store) -> Result<bool, StoreError> {
        STARTS.has(store, &self.key())
    }

    pub fn started(&self, store: &impl Store) -> Result<Option<StageStarted>, StoreError> {
        STARTS.get(store, &self.key())
    }

    /// Keeps an event as a report, if the stage has started.
    pub fn add_report(&self, store: &mut impl Store, logged: &Logged) -> Result<(), StoreError> {
        if !self.has_started(store)? {
            return Ok(());
        }
        let body = serde_json::from_str(logged.body_json()).map_err(StoreError::new)?;
        let report = Report { kind: logged.event().kind.clone(), body };
        let [run, name] = self.key();
        let index = logged.index();
        REPORTS.put(store, &[run, name, b"\0", &index.to_be_bytes()], &(index, report));
        Ok(())
    }

    /// Removes and returns all that is kept of the stage.
    pub fn take(&self, store: &mut impl Store) -> Result<Option<PendingRun>, StoreError> {
        let Some(started) = STARTS.take(store, &self.key())? else { return Ok(None) };
        let [run, name] = self.key();
        let mut reports = Vec::new();
        for (index, report) in REPORTS.starting(store, &[run, name, b"\0"])? {
            REPORTS.remove(store, &[run, name, b"\0", &index.to_be_bytes()]);
            reports.push(report);
        }
        Ok(Some(PendingRun { started, reports }))
    }
}
