//! Keeps one name to one type, so that a reader who has met a name knows what it means anywhere.

use std::collections::BTreeMap;

use regex::Regex;

use crate::source::rust_files_in;

/// Returns the files below `folder` that define a type of each name.
fn definitions_in(folder: &str) -> BTreeMap<String, Vec<String>> {
    // Only a definition at the left margin counts. Any other is local to a function, a trait or a test.
    let definition = Regex::new(r"(?m)^(?:pub(?:\(\w+\))? )?(?:struct|enum|trait|type) (\w+)").unwrap();
    let mut files_by_name: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for file in rust_files_in(folder) {
        if file.path.starts_with("src/bin/") {
            continue;
        }
        for found in definition.captures_iter(file.without_tests()) {
            files_by_name.entry(found[1].to_owned()).or_default().push(file.path.clone());
        }
    }
    files_by_name
}

#[test]
fn no_type_in_src_has_the_name_of_another() {
    let mut files_by_name = definitions_in("src");
    assert_eq!(files_by_name["Auditor"], ["src/auditor.rs"]);

    for library in ["ledger-schema/src", "replay/src"] {
        for (name, files) in definitions_in(library) {
            if let Some(own_files) = files_by_name.get_mut(&name) {
                own_files.extend(files);
            }
        }
    }
    files_by_name.retain(|_, files| files.len() > 1);
    assert!(files_by_name.is_empty(), "give each a name that says which it is: {files_by_name:#?}");
}
