//! Renders cases as a table in Markdown.

use super::{Case, Status, count_with};
use crate::base::text;

/// These limits keep a summary below the 1 MiB that GitHub takes.
const MOST_ROWS: usize = 200;
const MOST_DETAILS: usize = 8;
const LONGEST_TEXT_COLUMNS: usize = 400;
/// Each of these characters could start markup, a link, a mention or an emoji.
const SPECIAL: &str = "\\`*_[]<>|~&$!#@:";

pub fn render(title: &str, cases: &[Case]) -> String {
    let failed = count_with(Status::Failed, cases);
    let skipped = count_with(Status::Skipped, cases);
    let passed = count_with(Status::Passed, cases);
    let verdict = if failed > 0 { "failed" } else { "passed" };
    let mut page = format!(
        "### {title} {verdict}\n\n{passed} passed, {failed} failed, {skipped} not checked\n\n| | What | Result | Details |\n|---|---|---|---|\n"
    );

    // Failures come first, so that they are the last to be cut off.
    let mut sorted: Vec<_> = cases.iter().collect();
    sorted.sort_by_key(|case| case.status);
    for case in sorted.into_iter().take(MOST_ROWS) {
        page.push_str(&row(case));
    }
    if cases.len() > MOST_ROWS {
        page.push_str(&format!("\nand {} more\n", cases.len() - MOST_ROWS));
    }
    page.push('\n');
    page
}

fn row(case: &Case) -> String {
    let sign = match case.status {
        Status::Failed => "❌",
        Status::Skipped => "⚠️",
        Status::Passed => "✅",
    };
    let details: Vec<_> = case.details.iter().take(MOST_DETAILS).map(|detail| escaped(detail)).collect();
    format!("| {sign} | {} | {} | {} |\n", escaped(&case.name), escaped(&case.outcome), details.join("<br>"))
}

/// Returns text that stays in its cell, and stays text.
pub fn escaped(text: &str) -> String {
    let mut escaped = String::new();
    for c in text::one_line(console::truncate_str(text, LONGEST_TEXT_COLUMNS, "…")).chars() {
        if SPECIAL.contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_leave_its_cell() {
        assert_eq!(escaped("a|b\n[c](d)"), r"a\|b\\n\[c\](d)");
    }

    #[test]
    fn a_failure_is_shown_however_many_cases_passed_before_it() {
        let mut cases: Vec<_> =
            (0..MOST_ROWS).map(|number| Case::new(number, Status::Passed, "ok")).collect();
        cases.push(Case::new("train", Status::Failed, "diverged"));
        let page = render("stagelog replay", &cases);
        assert!(page.starts_with("### stagelog replay failed\n"));
        assert!(page.contains("| ❌ | train | diverged |  |\n"));
        assert!(page.ends_with("\nand 1 more\n\n"));
    }
}
