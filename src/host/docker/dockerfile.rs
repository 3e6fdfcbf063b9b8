//! Pins a Dockerfile to its base, and refuses what would have the engine fetch something.
//!
//! The engine pulls a missing image even when it is told not to pull, and `ADD` downloads outside
//! the build's network. So neither may be left in the text.

use std::collections::BTreeMap;

use super::is_same_reference;
use crate::base::error::{Error, Result};

/// Arguments that stand for the base in a `FROM`.
const BASE_ARGUMENTS: [&str; 2] = ["BASE", "BASE_IMAGE"];

/// Gives `text` with `id` in place of each mention of `base`. An error starts with `place` and the line.
pub fn pin(
    text: &str,
    place: &str,
    (base, id): (&str, &str),
    arguments: &BTreeMap<String, String>,
) -> Result<String> {
    let mut values = arguments.clone();
    values.extend(BASE_ARGUMENTS.map(|name| (name.to_owned(), base.to_owned())));
    let (mut pinned, mut stages, mut uses_base) = (String::new(), Vec::<String>::new(), false);
    for (number, instruction) in instructions(text) {
        let refuse = |message: String, hint: &str| {
            Error::bad_input(message).old_hint(hint).at(format_args!("{place}:{number}"))
        };
        let words: Vec<_> = instruction.split_whitespace().collect();
        let mut pin_image = |word: &str, stages: &[String]| {
            let image = substitute(word, &values);
            if image == "scratch" || stages.contains(&image.to_lowercase()) {
                return Ok(image);
            }
            uses_base = true;
            (image == id || is_same_reference(&image, base)).then(|| id.to_owned()).ok_or_else(|| {
                refuse(
                    format!("{image} is not the pinned base, {base}"),
                    "write `FROM $BASE`; no other image is fetched",
                )
            })
        };
        let flags = || words.iter().skip(1).take_while(|word| word.starts_with("--"));
        let operands = || words.iter().skip(1).filter(|word| !word.starts_with("--"));
        let line = match words[0].to_uppercase().as_str() {
            "FROM" => {
                let image = pin_image(operands().next().unwrap_or(&""), &stages)?;
                stages.push(operands().nth(2).unwrap_or(&"").to_lowercase());
                [&["FROM", image.as_str()][..], &operands().skip(1).copied().collect::<Vec<_>>()]
                    .concat()
                    .join(" ")
            }
            "COPY" if flags().any(|flag| flag.contains(['"', '\'', '\\'])) => {
                return Err(refuse("a flag of `COPY` has quotes or escapes".to_owned(), "write it plainly"));
            }
            "COPY" => match flags()
                .find_map(|flag| flag.strip_prefix("--from="))
                .filter(|from| from.parse::<u8>().is_err())
            {
                Some(from) => instruction.replacen(
                    &format!("--from={from}"),
                    &format!("--from={}", pin_image(from, &stages)?),
                    1,
                ),
                None => instruction.clone(),
            },
            // Only the engine knows what a variable or an escape will turn out to be.
            "ADD"
                if operands()
                    .take(operands().count().max(2) - 1)
                    .any(|source| source.contains([':', '$', '\\'])) =>
            {
                return Err(refuse(
                    "`ADD` could download a file".to_owned(),
                    "put it into the context, and `COPY` it",
                ));
            }
            "ONBUILD" => {
                return Err(refuse(
                    "`ONBUILD` could fetch something".to_owned(),
                    "put the instruction into the Dockerfile that needs it",
                ));
            }
            "ARG" | "ENV" => {
                for (name, value) in operands().filter_map(|word| word.split_once('=')) {
                    let value = substitute(value.trim_matches(['"', '\'']), &values);
                    values.entry(name.to_owned()).or_insert(value);
                }
                instruction.clone()
            }
            _ => instruction.clone(),
        };
        // The engine's own messages then have the right line too.
        pinned += &"\n".repeat(number - 1 - pinned.matches('\n').count());
        pinned += &line;
    }
    if !uses_base {
        return Err(Error::bad_input(format!("it does not build on {base}"))
            .old_hint("write `FROM $BASE`")
            .at(place));
    }
    Ok(pinned + "\n")
}

/// Each instruction with its first line's number, joined where lines are continued.
fn instructions(text: &str) -> Vec<(usize, String)> {
    let (mut all, mut continues) = (Vec::<(usize, String)>::new(), false);
    for (number, line) in (1..).zip(text.lines()) {
        if line.trim().is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        let continued = line.trim_end().strip_suffix('\\');
        match all.last_mut().filter(|_| continues) {
            Some((_, instruction)) => *instruction += continued.unwrap_or(line),
            None => all.push((number, continued.unwrap_or(line).to_owned())),
        }
        continues = continued.is_some();
    }
    all.retain(|(_, instruction)| !instruction.trim().is_empty());
    all
}

fn substitute(word: &str, values: &BTreeMap<String, String>) -> String {
    // A name sorts after each name that it starts with, and must be replaced before them.
    values.iter().rev().fold(word.to_owned(), |word, (name, value)| {
        word.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned(text: &str) -> Result<String, String> {
        pin(text, "D", ("tool:latest", "ID"), &BTreeMap::new()).map_err(|error| error.message)
    }

    #[test]
    fn every_way_to_name_the_base_becomes_its_id() {
        for from in [
            "FROM tool",
            "from --platform=x docker.io/library/tool:latest",
            "FROM ${BASE}",
            "FROM \\\r\n  $BASE_IMAGE",
        ] {
            assert_eq!(pinned(from).unwrap(), "FROM ID\n");
        }
        let staged = "ARG T=latest\n# one\nFROM tool:$T AS one\nFROM scratch\nCOPY --from=one a b\nCOPY --from=tool a b";
        assert_eq!(
            pinned(staged).unwrap(),
            "ARG T=latest\n\nFROM ID AS one\nFROM scratch\nCOPY --from=one a b\nCOPY --from=ID a b\n"
        );
    }

    #[test]
    fn nothing_else_can_be_fetched() {
        for (text, expected) in [
            ("FROM tool:2", "D:1: tool:2 is not the pinned base, tool:latest"),
            ("FROM tool\n\nCOPY --from=other a b", "D:3: other is not the pinned base, tool:latest"),
            ("FROM tool\nARG U=https://example.org\nADD $U/a b", "D:3: `ADD` could download a file"),
            ("FROM tool\nADD [\"https\\u003a//a\",\"b\"]", "D:2: `ADD` could download a file"),
            ("FROM tool\nONBUILD ADD a b", "D:2: `ONBUILD` could fetch something"),
            ("FROM tool\nCOPY --fr''om=other a b", "D:2: a flag of `COPY` has quotes or escapes"),
            ("FROM 5", "D:1: 5 is not the pinned base, tool:latest"),
            ("FROM scratch", "D: it does not build on tool:latest"),
        ] {
            assert_eq!(pinned(text).unwrap_err(), expected);
        }
    }
}
