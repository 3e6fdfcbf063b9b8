//! Shares this host's cores, memory and GPUs out among the stages that run at one time.

use std::{collections::BTreeMap, num::NonZeroUsize};

use ledger_schema::body::Gpus;

use super::PipelineStep;
use crate::{
    host::environment::{
        capacity,
        gpu::{self, Device},
    },
    stage::RunOptions,
};

/// What a step needs of the host. Only the points of a sweep are held to their cores and memory.
#[derive(Clone, Default)]
pub struct StepDemand {
    cores: Option<f64>,
    memory_bytes: Option<u64>,
    /// The device numbers of the GPUs that it uses.
    gpus: Vec<u32>,
    /// How many GPUs it uses, if any will do.
    any_gpus: u32,
}

impl StepDemand {
    pub fn of(step: &PipelineStep, run_options: &RunOptions) -> Self {
        let job = &step.job;
        let mut demand = Self { gpus: job.gpus(run_options.device), ..Self::default() };
        if !step.is_point {
            return demand;
        }
        demand.cores = step.cores.or(job.spec.resources.cpus).or(job.slurm.cpus.map(f64::from));
        demand.memory_bytes = job.spec.resources.memory_bytes.or(job.slurm.memory_bytes);
        if let Some(Gpus::Count(count @ 1..)) = job.spec.resources.gpus
            && run_options.device.is_none()
        {
            demand.gpus.clear();
            demand.any_gpus = count;
        }
        demand
    }

    /// Whether the step says what it needs. Any other may use the whole host.
    fn is_declared(&self) -> bool {
        self.cores.is_some() || self.memory_bytes.is_some() || self.any_gpus > 0
    }

    pub fn shares_gpu_with(&self, other: &Self) -> bool {
        self.gpus.iter().any(|gpu| other.gpus.contains(gpu))
    }
}

pub struct HostRoom {
    /// How many steps the user lets run at once. Without that, only those that declare their needs run side by side.
    at_once: Option<NonZeroUsize>,
    cores: f64,
    memory_bytes: u64,
    cards: u32,
    /// What each running step has.
    taken: BTreeMap<usize, StepDemand>,
}

impl HostRoom {
    pub fn new(at_once: Option<NonZeroUsize>, cores: f64, memory_bytes: u64, cards: u32) -> Self {
        Self { at_once, cores, memory_bytes, cards, taken: BTreeMap::new() }
    }

    /// Measures this host, as far as the `demands` call for that.
    pub fn of_this_host(at_once: Option<NonZeroUsize>, demands: &[StepDemand]) -> Self {
        if !demands.iter().any(StepDemand::is_declared) {
            return Self::new(at_once, f64::INFINITY, u64::MAX, 0);
        }
        let needs_cards = demands.iter().any(|demand| demand.any_gpus > 0);
        let cards = if needs_cards { gpu::visible().len() as u32 } else { 0 };
        Self::new(at_once, capacity::cores() as f64, capacity::memory_bytes(), cards)
    }

    pub fn has_room_for(&self, demand: &StepDemand) -> bool {
        // A step that asks for more than the host has still gets its turn, alone.
        if self.taken.is_empty() {
            return true;
        }
        let with_it = || self.taken.values().chain([demand]);
        let may_join = match self.at_once {
            Some(at_once) => self.taken.len() < at_once.get(),
            None => with_it().all(StepDemand::is_declared),
        };
        if !may_join || self.taken.values().any(|other| other.shares_gpu_with(demand)) {
            return false;
        }
        if !demand.is_declared() {
            return true;
        }
        let unstated_cores = if self.at_once.is_some() { 0.0 } else { 1.0 };
        let cores: f64 = with_it().map(|step| step.cores.unwrap_or(unstated_cores)).sum();
        let memory_bytes: u128 = with_it().filter_map(|step| step.memory_bytes).map(u128::from).sum();
        let has_cards = demand.any_gpus == 0 || self.first_free_cards(demand.any_gpus).is_some();
        cores <= self.cores && memory_bytes <= u128::from(self.memory_bytes) && has_cards
    }

    /// Returns the first of `count` free cards with consecutive numbers.
    fn first_free_cards(&self, count: u32) -> Option<u32> {
        let is_free = |card: u32| self.taken.values().all(|step| !step.gpus.contains(&card));
        (0..=self.cards.checked_sub(count)?).find(|&first| (first..first + count).all(is_free))
    }

    /// Gives a step its room, and returns the first of its GPUs if those were chosen here.
    pub fn take(&mut self, step: usize, demand: &StepDemand) -> Option<Device> {
        let mut taken = demand.clone();
        let first = if demand.any_gpus > 0 { self.first_free_cards(demand.any_gpus) } else { None };
        if let Some(first) = first {
            taken.gpus.extend(first..first + demand.any_gpus);
        }
        self.taken.insert(step, taken);
        first.map(Device::Cuda)
    }

    pub fn give_back(&mut self, step: usize) {
        self.taken.remove(&step);
    }
}
