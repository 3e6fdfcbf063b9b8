//! Reads which job, and which of its steps, a user means.

use std::{collections::BTreeSet, str::FromStr};

use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum JobStepsError {
    #[error("{text:?} is not a job such as 42, 42.0 or 42.batch")]
    NotAJob { text: String },
    #[error("a profile is of one job; give the others a command each")]
    SeveralJobs,
}

impl Fact for JobStepsError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A job, and some or all of its steps.
#[derive(Clone, Default)]
pub struct JobSteps {
    /// With no job, whichever job the files are of is meant.
    pub job: Option<u64>,
    /// With no steps, all are meant.
    pub steps: BTreeSet<String>,
}

impl JobSteps {
    pub fn covers(&self, step: &str) -> bool {
        self.steps.is_empty() || self.steps.contains(step)
    }
}

impl FromStr for JobSteps {
    type Err = JobStepsError;

    /// Reads `42`, `42.batch` or `42.0,42.1`.
    fn from_str(text: &str) -> Result<Self, JobStepsError> {
        let mut chosen = Self::default();
        let mut names_whole_job = false;
        for item in text.split(',').map(str::trim) {
            let not_a_job = || JobStepsError::NotAJob { text: item.to_owned() };
            let job = match item.split_once('.') {
                Some((_, "")) => return Err(not_a_job()),
                Some((job, step)) => {
                    chosen.steps.insert(step.to_owned());
                    job
                }
                None => {
                    names_whole_job = true;
                    item
                }
            };
            let job: u64 = job.parse().map_err(|_| not_a_job())?;
            if chosen.job.is_some_and(|earlier| earlier != job) {
                return Err(JobStepsError::SeveralJobs);
            }
            chosen.job = Some(job);
        }
        if names_whole_job {
            chosen.steps.clear();
        }
        Ok(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_with_no_step_covers_all_its_steps() {
        let some: JobSteps = "42.0, 42.batch".parse().unwrap();
        assert_eq!(some.job, Some(42));
        assert!(some.covers("batch") && !some.covers("1"));
        let all: JobSteps = "42.0,42".parse().unwrap();
        assert!(all.covers("1"));
    }

    #[test]
    fn the_text_must_name_one_job() {
        for text in ["", "42.", "train", "42,"] {
            assert!(matches!(text.parse::<JobSteps>(), Err(JobStepsError::NotAJob { .. })), "{text}");
        }
        assert!(matches!("42.0,43.0".parse::<JobSteps>(), Err(JobStepsError::SeveralJobs)));
    }
}
