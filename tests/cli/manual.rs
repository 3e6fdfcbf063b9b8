//! Types the `console` blocks of the README and the guides into a shell, and expects what they show.
//!
//! In what is shown, `…` stands for any text in a line, and alone for any lines. Digests, ids, times and durations may
//! differ. A block that is fenced as `toml NAME`, `yaml NAME` or `awk NAME` is written to that file. A command that
//! does not exit 0 says so.

use crate::{
    parts,
    sandbox::{NOTE_OF_NO_NAMESPACE, Sandbox},
};

fn follow(page: &str) {
    let text = std::fs::read_to_string(parts::checkout().join(page)).unwrap();
    let sandbox = Sandbox::new();
    let mut script = "set +e; exec 2>&1\n".to_owned();
    let mut shown = Vec::new();
    for (fence, block) in text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
        if let Some(("toml" | "yaml" | "awk", name)) = fence.split_once(' ') {
            script += &format!("cat > {name} <<'END'\n{block}END\n");
        }
        if fence != "console" {
            continue;
        }
        for step in format!("\n{block}").split("\n$ ").skip(1) {
            let (command, output) = step.split_once('\n').unwrap_or((step, ""));
            script += &format!("{command}\necho \"§$?§\"\n");
            shown.push((command.to_owned(), masked(output)));
        }
    }
    let printed = sandbox.ok(&script);
    let printed = regex::Regex::new(NOTE_OF_NO_NAMESPACE).unwrap().replace_all(&printed, "");
    let printed: Vec<_> = printed.split('§').collect();
    assert!(!shown.is_empty() && printed.len() == 2 * shown.len() + 1, "{printed:?}");
    for ((command, shown), [printed, code]) in shown.iter().zip(printed.as_chunks().0) {
        let printed = masked(printed);
        let [expected, lines] = [shown, &printed].map(|text| Vec::from_iter(text.trim_matches('\n').lines()));
        assert!(fits(&expected, &lines), "{page}: $ {command}\nshows\n{shown}\nbut prints{printed}");
        assert_eq!(command.split_once("# exit ").map_or("0", |(_, code)| code), *code, "{page}: $ {command}");
    }
}

fn masked(text: &str) -> String {
    let varying = regex::Regex::new(r"\d{4}-\d\d-\d\dT[\d:.]+Z|\b[0-9a-f]{8,}\b|[\d.]+ m?s\b").unwrap();
    varying.replace_all(text, "#").into_owned()
}

fn fits(shown: &[&str], printed: &[&str]) -> bool {
    match (shown, printed) {
        ([any, rest @ ..], _) if any.trim() == "…" => {
            (0..=printed.len()).any(|skipped| fits(rest, &printed[skipped..]))
        }
        ([pattern, shown @ ..], [line, printed @ ..]) => {
            let pattern =
                regex::Regex::new(&format!("^{}$", regex::escape(pattern).replace('…', ".*"))).unwrap();
            pattern.is_match(line) && fits(shown, printed)
        }
        _ => shown.is_empty() && printed.is_empty(),
    }
}

#[test]
fn the_readme() {
    follow("README.md");
}

#[test]
fn the_tutorial() {
    follow("docs/tutorial.md");
}

#[test]
fn the_guide_for_auditors() {
    follow("docs/guides/audit.md");
}

#[test]
fn the_guide_to_experiments() {
    follow("docs/guides/experiments.md");
}

#[test]
fn the_guide_for_ci() {
    follow("docs/guides/ci.md");
}

#[test]
fn other_output_does_not_fit() {
    assert!(fits(&["a…c", "…", "d"], &["abc", "x", "y", "d"]));
    assert!(!fits(&["a…c"], &["abd"]) && !fits(&["a"], &["a", "b"]) && !fits(&["…", "a"], &["b"]));
}
