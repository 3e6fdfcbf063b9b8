//! Events about the profiles that Slurm gathers of a job.

use std::collections::BTreeMap;

use super::StoredFile;
use crate::{Digest, ObjectRef, RunId, StageName};

record! {
    /// A job's files, one for each step and node, became one.
    ProfileMerged {
        /// The job's id.
        pub job: u64,
        /// The SHA-256 of each file, by name.
        pub files: BTreeMap<String, Digest>,
        /// How many steps they cover.
        pub steps: u64,
        /// How many different nodes.
        pub nodes: u64,
        /// The merged file.
        pub merged: ObjectRef,
    }
}

record! {
    /// A CSV file was made from a merged profile.
    ProfileExtracted {
        /// The SHA-256 of the profile.
        pub merged: Digest,
        /// Such as `Tasks`.
        pub series: String,
        /// `Node:TimeSeries`, `Node:Totals`, or the name of an item.
        pub extract: String,
        /// The steps that it covers.
        pub steps: Vec<String>,
        /// The SHA-256 of the CSV file.
        pub sha256: Digest,
    }
}

record! {
    /// Extracts of a profile were held against each other.
    ProfileAudited {
        /// The files.
        pub files: Vec<StoredFile>,
        /// Whether they agree.
        pub passed: bool,
        /// How many values were checked.
        pub checked: u64,
        /// How many were wrong.
        pub faults: u64,
        /// The first of those, for people.
        pub problems: Vec<String>,
    }
}

record! {
    /// A profile belongs to a run of a stage.
    ProfileAttached {
        /// The stage.
        pub stage: StageName,
        /// Its run.
        pub run: RunId,
        /// The Slurm job that this was part of.
        pub job: u64,
        /// The merged profile.
        pub merged: ObjectRef,
        /// Its totals.
        pub steps: Vec<StepTotals>,
    }
}

record! {
    /// What the tasks of one step of a job used, as far as it was sampled.
    StepTotals {
        /// Its number, or `batch`.
        pub step: String,
        /// How many nodes it had.
        pub nodes: u64,
        /// How many of its tasks have samples.
        pub tasks: u64,
        /// The time of the last sample.
        pub elapsed_seconds: f64,
        /// The processor time of all tasks.
        pub cpu_seconds: f64,
        /// The largest resident size of any one task.
        pub peak_rss_kib: f64,
        /// What all tasks read.
        pub read_mib: f64,
        /// What they wrote.
        pub written_mib: f64,
    }
}
