//! A check's results as JUnit XML and as Markdown.
//!
//! Invariant: a command that does not exit 0 leaves a failure in both, whatever stopped it.

use std::{
    fmt::Write as _,
    fs::{self, File},
    io::{self, Write as _},
    path::PathBuf,
};

use quick_xml::{Writer, events::BytesText};

use crate::base::{
    error::{Doing as _, Exit, Result},
    notice,
    os::files,
    text,
};

/// GitHub takes a summary of up to 1 MiB.
const MOST_ROWS: usize = 200;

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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Failed,
    Skipped,
    Passed,
}

pub struct Case {
    pub name: String,
    pub status: Status,
    /// A word or two, such as a verdict.
    pub outcome: String,
    pub details: Vec<String>,
}

impl Case {
    pub fn new(name: impl ToString, status: Status, outcome: impl ToString) -> Self {
        Self { name: name.to_string(), status, outcome: outcome.to_string(), details: Vec::new() }
    }

    pub fn with(mut self, details: impl IntoIterator<Item = impl ToString>) -> Self {
        self.details.extend(details.into_iter().map(|detail| detail.to_string()));
        self
    }
}

impl Reports {
    /// Runs a command that adds its cases to a list.
    pub fn around(&self, command: &str, work: impl FnOnce(&mut Vec<Case>) -> Result<Exit>) -> Result<Exit> {
        self.junit.iter().try_for_each(|path| files::check_spares(path, "<"))?;
        // If we are killed, an earlier pass must not stand.
        let old = self.junit.as_ref().filter(|path| files::is_replaceable(path));
        old.map(|path| fs::write(path, "").doing("write", path)).transpose()?;
        let mut cases = Vec::new();
        let result = work(&mut cases);
        let exit = result.as_ref().map_or_else(|error| error.exit, |&exit| exit);
        if exit != Exit::Success && cases.iter().all(|case| case.status != Status::Failed) {
            let error = result.as_ref().err();
            let details = error.iter().flat_map(|error| [&error.message].into_iter().chain(&error.hint));
            cases
                .push(Case::new(command, Status::Failed, format_args!("exit {}", exit.code())).with(details));
        }
        let written = self.write(&format!("stagelog {command}"), cases);
        if exit == Exit::Success {
            return written.and(result);
        }
        written.unwrap_or_else(|error| notice::error(&error));
        result
    }

    fn write(&self, title: &str, mut cases: Vec<Case>) -> Result<()> {
        if let Some(path) = &self.junit {
            files::save(path, &junit(title, &cases).expect("memory does not fail"))?;
        }
        let Some(path) = &self.summary else { return Ok(()) };
        cases.sort_by_key(|case| case.status);
        files::create_folder(files::parent(path))?;
        let file = File::options().append(true).create(true).open(path);
        file.and_then(|mut file| file.write_all(markdown(title, &cases).as_bytes())).doing("write", path)
    }
}

fn tally(cases: &[Case], status: Status) -> usize {
    cases.iter().filter(|case| case.status == status).count()
}

fn junit(title: &str, cases: &[Case]) -> io::Result<Vec<u8>> {
    // XML has no way to write control characters, or these two.
    let text = |text: &str| text::clean(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    let case = |xml: &mut Writer<Vec<u8>>, Case { name, status, outcome, details }: &Case| {
        let (outcome, details) = (text(outcome), text(&details.join("\n")));
        xml.create_element("testcase")
            .with_attributes([("classname", title), ("name", &text(name))])
            .write_inner_content(|xml| {
                let (element, content) = match status {
                    Status::Passed => (xml.create_element("system-out"), format!("{outcome}\n{details}")),
                    Status::Skipped => {
                        (xml.create_element("skipped").with_attribute(("message", &*outcome)), details)
                    }
                    Status::Failed => {
                        (xml.create_element("failure").with_attribute(("message", &*outcome)), details)
                    }
                };
                element.write_text_content(BytesText::new(content.trim_end())).map(drop)
            })?;
        Ok(())
    };
    let [tests, failures, skipped] =
        [cases.len(), tally(cases, Status::Failed), tally(cases, Status::Skipped)]
            .map(|number| number.to_string());
    let counts =
        [("name", title), ("tests", &tests), ("failures", &failures), ("errors", "0"), ("skipped", &skipped)];
    let mut xml = Writer::new_with_indent(b"<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n".to_vec(), ' ', 2);
    xml.create_element("testsuites").write_inner_content(|xml| {
        let suite = xml.create_element("testsuite").with_attributes(counts);
        suite.write_inner_content(|xml| cases.iter().try_for_each(|one| case(xml, one))).map(drop)
    })?;
    Ok([xml.into_inner(), b"\n".to_vec()].concat())
}

fn markdown(title: &str, cases: &[Case]) -> String {
    let text = |text: &str| -> String {
        let line = text::one_line(console::truncate_str(text, 400, "…"));
        line.chars()
            .flat_map(|c| "\\`*_[]<>|~&$!#@:".contains(c).then_some('\\').into_iter().chain([c]))
            .collect()
    };
    let [failed, skipped, passed] =
        [Status::Failed, Status::Skipped, Status::Passed].map(|status| tally(cases, status));
    let verdict = if failed > 0 { "failed" } else { "passed" };
    let mut page = format!(
        "### {title} {verdict}\n\n{passed} passed, {failed} failed, {skipped} not checked\n\n| | What | Result | Details |\n|---|---|---|---|\n"
    );
    for Case { name, status, outcome, details } in cases.iter().take(MOST_ROWS) {
        let sign = ["❌", "⚠️", "✅"][*status as usize];
        let details: Vec<_> = details.iter().take(8).map(|detail| text(detail)).collect();
        let _ = writeln!(page, "| {sign} | {} | {} | {} |", text(name), text(outcome), details.join("<br>"));
    }
    if cases.len() > MOST_ROWS {
        let _ = writeln!(page, "\nand {} more", cases.len() - MOST_ROWS);
    }
    page + "\n"
}
