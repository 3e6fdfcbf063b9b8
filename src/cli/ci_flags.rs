//! The flags `--junit` and `--summary`, which the commands that check something share.
//!
//! Invariant: a command that does not exit 0 leaves a failure in both reports, whatever stopped it.

use std::path::PathBuf;

use super::{exit::Exit, pasted};
use crate::{
    base::{error::Result, notice},
    views::{
        ci,
        ci::{Case, Status},
    },
};

#[derive(clap::Args)]
#[command(next_help_heading = "For CI")]
pub struct Reports {
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Append a summary in Markdown, as to $GITHUB_STEP_SUMMARY
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
}

impl Reports {
    /// Runs a command that adds its cases to a list, and then writes the reports that were asked for.
    pub fn around(&self, command: &str, work: impl FnOnce(&mut Vec<Case>) -> Result<Exit>) -> Result<Exit> {
        if let Some(path) = &self.junit {
            ci::clear_junit(path)?;
        }
        let mut cases = Vec::new();
        let result = work(&mut cases);
        let exit = match &result {
            Ok(exit) => *exit,
            Err(error) => Exit::from(error.kind()),
        };

        let has_failed = exit != Exit::Success;
        if has_failed && cases.iter().all(|case| case.status != Status::Failed) {
            let mut case = Case::new(command, Status::Failed, format_args!("exit {}", exit.code()));
            if let Err(error) = &result {
                case = case.with([error]).with(pasted::hint_of(error));
            }
            cases.push(case);
        }
        match self.write(&format!("stagelog {command}"), &cases) {
            Ok(()) => {}
            // The command's own failure says more than a report that could not be written, and keeps its code.
            Err(error) if has_failed => notice::error(&error),
            Err(error) => return Err(error),
        }
        result
    }

    fn write(&self, title: &str, cases: &[Case]) -> Result<()> {
        if let Some(path) = &self.junit {
            ci::save_junit(path, title, cases)?;
        }
        if let Some(path) = &self.summary {
            ci::append_summary(path, title, cases)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::ViewError;

    fn junit_after(result: Result<Exit>) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("junit.xml");
        let reports = Reports { junit: Some(path.clone()), summary: None };
        let _ = reports.around("replay", |cases| {
            cases.push(Case::new("train", Status::Passed, "identical"));
            result
        });
        std::fs::read_to_string(path).unwrap()
    }

    #[test]
    fn a_command_that_fails_leaves_a_failure_even_if_all_its_cases_passed() {
        assert!(junit_after(Ok(Exit::Success)).contains(r#"failures="0""#));
        assert!(junit_after(Ok(Exit::Unavailable)).contains(r#"<failure message="exit 3">"#));
        let after_error = junit_after(Err(ViewError::NoLogs.into()));
        assert!(after_error.contains("there are no logs there\nname a stage that has ended"));
    }
}
