//! Checks that the manual's links lead somewhere, and that every page can be found from the README.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::source::{checkout, files_in, read};

fn pages() -> Vec<PathBuf> {
    let mut pages = files_in("docs", "md");
    pages.push("README.md".into());
    pages
}

/// Returns the anchor that GitHub gives to each heading of a page.
fn anchors(page: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    for heading in Regex::new(r"(?m)^#+ (.*)$").unwrap().captures_iter(page) {
        let mut anchor = heading[1].to_lowercase().replace(' ', "-");
        anchor.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
        anchors.push(anchor);
    }
    anchors
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if !checkout().join(&target).exists() {
        return false;
    }
    anchor.is_empty() || anchors(&read(&target)).iter().any(|known| known == anchor)
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let readme = Path::new("README.md");
    assert!(!leads_somewhere(readme, "docs/absent.md") && !leads_somewhere(readme, "#absent"));

    let link = Regex::new(r"\]\(([^):]+)\)").unwrap();
    let mut broken = Vec::new();
    for page in pages() {
        for found in link.captures_iter(&read(&page)) {
            if !leads_somewhere(&page, &found[1]) {
                broken.push(format!("{}: {}", page.display(), &found[1]));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_path_that_the_code_or_the_architecture_names_is_there() {
    let mut files = vec![PathBuf::from("docs/architecture.md")];
    for folder in ["src", "replay/src", "ledger-schema/src"] {
        files.extend(files_in(folder, "rs"));
    }
    let named = Regex::new(r"\b(docs/[\w/-]+\.md|(?:replay/|ledger-schema/)?src/[\w/]+\.rs)").unwrap();
    let mut absent = Vec::new();
    for file in files {
        for found in named.find_iter(&read(&file)) {
            if !checkout().join(found.as_str()).exists() {
                absent.push(format!("{}: {}", file.display(), found.as_str()));
            }
        }
    }
    assert!(absent.is_empty(), "{absent:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let readme = read(Path::new("README.md"));
    let mut unlisted = files_in("docs", "md");
    unlisted.retain(|page| !readme.contains(&format!("({})", page.display())));
    assert!(unlisted.is_empty(), "{unlisted:#?}");
}
