//! Renders cases as JUnit XML.

use std::io;

use quick_xml::{Writer, events::BytesText};

use super::{Case, Status, count_with};
use crate::base::text;

const DECLARATION: &[u8] = b"<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";

pub fn render(title: &str, cases: &[Case]) -> Vec<u8> {
    let mut xml = Writer::new_with_indent(DECLARATION.to_vec(), b' ', 2);
    xml.create_element("testsuites")
        .write_inner_content(|xml| write_suite(xml, title, cases))
        .expect("memory does not fail");
    let mut bytes = xml.into_inner();
    bytes.push(b'\n');
    bytes
}

fn write_suite(xml: &mut Writer<Vec<u8>>, title: &str, cases: &[Case]) -> io::Result<()> {
    let tests = cases.len().to_string();
    let failures = count_with(Status::Failed, cases).to_string();
    let skipped = count_with(Status::Skipped, cases).to_string();
    let attributes =
        [("name", title), ("tests", &tests), ("failures", &failures), ("errors", "0"), ("skipped", &skipped)];
    xml.create_element("testsuite").with_attributes(attributes).write_inner_content(|xml| {
        for case in cases {
            xml.create_element("testcase")
                .with_attributes([("classname", title), ("name", &xml_safe(&case.name))])
                .write_inner_content(|xml| write_outcome(xml, case))?;
        }
        Ok(())
    })?;
    Ok(())
}

fn write_outcome(xml: &mut Writer<Vec<u8>>, case: &Case) -> io::Result<()> {
    let outcome = xml_safe(&case.outcome);
    let details = xml_safe(&case.details.join("\n"));
    let message = ("message", outcome.as_str());
    let (element, content) = match case.status {
        Status::Passed => (xml.create_element("system-out"), format!("{outcome}\n{details}")),
        Status::Skipped => (xml.create_element("skipped").with_attribute(message), details),
        Status::Failed => (xml.create_element("failure").with_attribute(message), details),
    };
    element.write_text_content(BytesText::new(content.trim_end()))?;
    Ok(())
}

/// Replaces what XML has no way to write: control characters, U+FFFE and U+FFFF.
fn xml_safe(text: &str) -> String {
    text::clean(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text() {
        let case = Case::new("a\"<b>", Status::Failed, "diverged").with(["</failure>\x1b\u{ffff}"]);
        let xml = String::from_utf8(render("stagelog replay", &[case])).unwrap();
        assert!(xml.contains(r#"tests="1" failures="1" errors="0" skipped="0""#));
        assert!(xml.contains(r#"name="a&quot;&lt;b&gt;""#));
        assert!(xml.contains("&lt;/failure&gt;\\u{1b}\u{fffd}</failure>"));
    }
}
