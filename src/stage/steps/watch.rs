//! Signs a command's notes and steps while it runs, so that a kill does not lose them.

use std::time::{Duration, Instant};

use ledger_schema::{
    Draft,
    body::{ExactRun, StageStarted, StepsRecorded},
};
use tempfile::TempDir;

use super::{Channel, ExactReports, HookOrder, Resumption, StepError, notes, signer::StepSigner};
use crate::{
    base::{
        error::{Error, Result},
        notice,
    },
    host::runners::ChannelPlace,
    stage::{Execution, Outcome, Recording, StepsUnseen},
};

/// The pause between two events is this share of the time since the first. So a kill loses little of any run, and a
/// day's run has under 250 events for each rank.
const PAUSE_SHARE: u32 = 8;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// The channel of one recorded command.
pub struct RunWatch<'a> {
    channel: Channel,
    listener: ChannelListener<'a>,
    resumption: Option<&'a Resumption>,
    /// The warnings about a resumption, which are signed with the end of the run.
    warnings: Vec<String>,
    is_placed: bool,
    _folder: TempDir,
}

/// What a watch adds to the end of a successful run.
#[derive(Default)]
pub struct WatchSummary {
    pub warnings: Vec<String>,
    pub exact: Option<ExactRun>,
}

struct ChannelListener<'a> {
    execution: &'a Execution<'a>,
    recording: &'a Recording<'a>,
    /// This is absent unless the stage's steps are watched.
    signer: Option<StepSigner<'a>>,
    notes: Vec<Draft>,
    exact: ExactReports,
    /// When the first event was signed, and when the latest.
    signed: Option<(Instant, Instant)>,
    /// No report was taken after this error, so the record has a gap.
    loss: Option<Error>,
}

impl<'a> RunWatch<'a> {
    /// Returns `None` for a stage that needs no channel: a built-in one, or a container without the hook.
    pub fn open(
        execution: &'a Execution<'a>,
        recording: &'a Recording<'a>,
        resumption: Option<&'a Resumption>,
    ) -> Result<Option<Self>> {
        let spec = &execution.job.spec;
        let is_in_container = execution.setup.image.is_some();
        let placement = execution.job.placement(execution.setup.run_options.device);
        let mut order = HookOrder::of(spec, placement, execution.workspace, is_in_container);
        if execution.job.declaration().command.is_none() || (is_in_container && order.is_none()) {
            return Ok(None);
        }
        let resumption = resumption.filter(|resumption| resumption.saves_work());
        let resumed_at = resumption.map(|resumption| resumption.step);

        let mut signer = None;
        if let Some(order) = &mut order
            && order.takes_digests
        {
            order.keeps_states = !spec.no_store;
            order.keeps_first_state = resumed_at.is_none();
            order.start_at = resumed_at;
            if resumed_at.is_some() {
                order.operators_of = None;
            }
            signer = Some(StepSigner::new(execution, resumed_at.unwrap_or(0)));
        }
        let folder = execution.objects.temporary()?;
        let channel = Channel::open(folder.path(), order.as_ref())?;

        if let Some(resumption) = resumption
            && let Some(signer) = &mut signer
        {
            for rank in resumption.steps.ranks() {
                let state = resumption.steps.state(rank, resumption.step).expect("all ranks have kept it");
                channel.supply_start(rank, state, &spec.outputs, |_| true, execution.objects)?;
            }
            (signer.ready, signer.retaken) = resumption.split(execution.objects)?;
            notice::note(format_args!("{} resumes at step {}", execution.job.name, resumption.step));
        }
        let listener = ChannelListener {
            execution,
            recording,
            signer,
            notes: Vec::new(),
            exact: ExactReports::default(),
            signed: None,
            loss: None,
        };
        Ok(Some(Self {
            channel,
            listener,
            resumption,
            warnings: Vec::new(),
            is_placed: placement.is_some(),
            _folder: folder,
        }))
    }

    pub fn place(&self) -> ChannelPlace {
        self.channel.place()
    }

    /// Takes note of how the run has `started`. Returns the events that it inherits, which belong directly after that.
    pub fn begin(&mut self, started: &StageStarted) -> Vec<StepsRecorded> {
        if let Some(resumption) = self.resumption
            && let Some(warning) = resumption.warning(started)
        {
            notice::warn(format_args!("stage {}: {warning}", self.listener.execution.job.name));
            self.warnings.push(warning);
        }
        match &mut self.listener.signer {
            Some(signer) => std::mem::take(&mut signer.ready),
            None => Vec::new(),
        }
    }

    /// Does `work`, which runs the command. Unless the second result is an error, all that it reported is signed.
    pub fn during(mut self, work: impl FnOnce() -> Outcome) -> (Outcome, Result<WatchSummary>) {
        let outcome = self.channel.while_looking(work, |channel| self.listener.look(channel));
        if let Err(error) = self.listener.finish(&mut self.channel, outcome.result.is_ok()) {
            return (outcome, Err(error));
        }
        if let Some(signer) = self.listener.signer {
            self.warnings.extend(signer.retaken.warning);
        }
        let job = self.listener.execution.job;
        let exact = self.listener.exact.run(self.is_placed);
        if job.spec.exact.is_some() && exact.is_none() && outcome.result.is_ok() {
            let warning = Error::from(StepError::NothingExact);
            self.warnings.push(warning.to_string());
            notice::tolerated(&warning.at(format_args!("stage {}", job.name)));
        }
        (outcome, Ok(WatchSummary { warnings: self.warnings, exact }))
    }
}

impl ChannelListener<'_> {
    fn look(&mut self, channel: &mut Channel) {
        self.take_reports(channel);
        if self.is_due() {
            // What cannot be signed now, as while a server is away, waits for the next time.
            let _ = self.sign();
        }
    }

    fn take_reports(&mut self, channel: &mut Channel) {
        if self.loss.is_some() {
            return;
        }
        let mut take = || {
            self.notes.extend(notes::new_drafts(channel, &self.execution.secrets)?);
            // This comes before the steps, so that no run can resume from a state that follows a refusal.
            if self.execution.job.spec.exact.is_some() {
                self.exact.take(channel, &self.execution.secrets)?;
                self.exact.check()?;
            }
            match &mut self.signer {
                Some(signer) => signer.take_reports(channel),
                None => Ok(()),
            }
        };
        if let Err(error) = take() {
            // The stage will fail, so the training should not go on for days.
            channel.tell_to_stop();
            self.loss = Some(error);
        }
    }

    fn is_due(&self) -> bool {
        let Some((first, latest)) = self.signed else { return true };
        latest.elapsed() >= (first.elapsed() / PAUSE_SHARE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }

    fn sign(&mut self) -> Result<()> {
        let mut drafts = self.notes.clone();
        if let Some(signer) = &mut self.signer {
            signer.close_chunks()?;
            drafts.extend(signer.ready.iter().map(|event| Draft::witnessed(&event.clone().into())));
        }
        if drafts.is_empty() {
            return Ok(());
        }
        let now = Instant::now();
        self.signed = Some((self.signed.map_or(now, |(first, _)| first), now));
        let stage = self.recording.stage;
        self.recording.writer.append(drafts.into_iter().map(|draft| draft.about(stage.clone())).collect())?;

        self.notes.clear();
        if let Some(signer) = &mut self.signer {
            signer.ready.clear();
        }
        Ok(())
    }

    fn finish(&mut self, channel: &mut Channel, has_succeeded: bool) -> Result<()> {
        self.take_reports(channel);
        if let Some(loss) = self.loss.take() {
            return Err(loss);
        }
        if let Some(signer) = &mut self.signer {
            signer.take_counts(channel);
            let stage = &self.execution.job.name;
            if signer.is_unordered() {
                notice::tolerated(&Error::from(StepsUnseen::Unordered).at(format_args!("stage {stage}")));
            } else if has_succeeded && !signer.has_seen_steps() {
                // A command that has failed may not have come to its first step, which says nothing about the hook.
                notice::tolerated(&Error::from(StepsUnseen::None).at(format_args!("stage {stage}")));
            }
        }
        self.sign()
    }
}
