//! Pins a Dockerfile to its base, and refuses what would have the engine fetch something.
//!
//! The engine pulls a missing image even when it is told not to pull, and `ADD` downloads outside
//! the build's network. So neither may be left in the text.

use std::collections::BTreeMap;

use super::reference::is_same_reference;
use crate::base::error::{Error, ErrorKind, Fact, Result};

/// Arguments that stand for the base in a `FROM`.
const BASE_ARGUMENTS: [&str; 2] = ["BASE", "BASE_IMAGE"];

#[derive(Debug, thiserror::Error)]
pub enum DockerfileError {
    #[error("{image} is not the pinned base, {base}")]
    OtherImage { image: String, base: String },
    #[error("a flag of `COPY` has quotes or escapes")]
    QuotedCopyFlag,
    #[error("`ADD` could download a file")]
    AddCouldDownload,
    #[error("`ONBUILD` could fetch something")]
    OnBuild,
    #[error("it does not build on {base}")]
    BaseUnused { base: String },
}

impl Fact for DockerfileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Returns `text` with `id` in place of each mention of `base`. An error starts with `place` and the line.
pub fn pin(
    text: &str,
    place: &str,
    (base, id): (&str, &str),
    arguments: &BTreeMap<String, String>,
) -> Result<String> {
    let mut values = arguments.clone();
    for name in BASE_ARGUMENTS {
        values.insert(name.to_owned(), base.to_owned());
    }
    let mut pinner = Pinner { base, id, values, stages: Vec::new(), uses_base: false };

    let mut pinned = String::new();
    for instruction in instructions(text) {
        let line = pinner
            .pin_instruction(&instruction)
            .map_err(|fact| Error::from(fact).at(format_args!("{place}:{}", instruction.line_number)))?;
        // Each instruction stays on its line, so that the engine's own messages name the right one.
        let lines_ended = pinned.matches('\n').count();
        pinned += &"\n".repeat(instruction.line_number - 1 - lines_ended);
        pinned += &line;
    }
    if !pinner.uses_base {
        return Err(Error::from(DockerfileError::BaseUnused { base: base.to_owned() }).at(place));
    }
    Ok(pinned + "\n")
}

/// What is known from the instructions that have been read so far.
struct Pinner<'a> {
    base: &'a str,
    id: &'a str,
    /// The values of arguments and variables, by name.
    values: BTreeMap<String, String>,
    /// The names of the build's stages, in lower case. A stage that has no name has an empty one here.
    stages: Vec<String>,
    uses_base: bool,
}

impl Pinner<'_> {
    /// Returns the instruction as the engine is to see it.
    fn pin_instruction(&mut self, instruction: &DockerInstruction) -> Result<String, DockerfileError> {
        match instruction.keyword().as_str() {
            "FROM" => return self.pin_from(instruction),
            "COPY" => return self.pin_copy(instruction),
            "ADD" => check_add(instruction)?,
            "ONBUILD" => return Err(DockerfileError::OnBuild),
            "ARG" | "ENV" => self.learn_values(instruction),
            _ => {}
        }
        Ok(instruction.text.clone())
    }

    /// Pins `FROM IMAGE [AS NAME]`. Its flags are dropped, since `--platform` could mean another image.
    fn pin_from(&mut self, instruction: &DockerInstruction) -> Result<String, DockerfileError> {
        let operands = instruction.operands();
        let image = self.pin_image(operands.first().unwrap_or(&""))?;
        let stage = operands.get(2).unwrap_or(&"");
        self.stages.push(stage.to_lowercase());

        let mut words = vec!["FROM", &image];
        words.extend(operands.iter().skip(1));
        Ok(words.join(" "))
    }

    fn pin_copy(&mut self, instruction: &DockerInstruction) -> Result<String, DockerfileError> {
        let flags = instruction.flags();
        // The engine removes quotes and escapes, so they could hide a `--from`.
        if flags.iter().any(|flag| flag.contains(['"', '\'', '\\'])) {
            return Err(DockerfileError::QuotedCopyFlag);
        }
        let Some(source) = flags.iter().find_map(|flag| flag.strip_prefix("--from=")) else {
            return Ok(instruction.text.clone());
        };
        let is_stage_number = source.parse::<u8>().is_ok();
        if is_stage_number {
            return Ok(instruction.text.clone());
        }
        let image = self.pin_image(source)?;
        Ok(instruction.text.replacen(&format!("--from={source}"), &format!("--from={image}"), 1))
    }

    /// Returns what must stand in place of a word that names an image or an earlier stage.
    fn pin_image(&mut self, word: &str) -> Result<String, DockerfileError> {
        let image = substitute(word, &self.values);
        if image == "scratch" || self.stages.contains(&image.to_lowercase()) {
            return Ok(image);
        }
        if image != self.id && !is_same_reference(&image, self.base) {
            return Err(DockerfileError::OtherImage { image, base: self.base.to_owned() });
        }
        self.uses_base = true;
        Ok(self.id.to_owned())
    }

    /// Notes each `NAME=VALUE`. The first value of a name stays, so the stage's arguments beat the file's defaults.
    fn learn_values(&mut self, instruction: &DockerInstruction) {
        for operand in instruction.operands() {
            if let Some((name, value)) = operand.split_once('=') {
                let value = substitute(value.trim_matches(['"', '\'']), &self.values);
                self.values.entry(name.to_owned()).or_insert(value);
            }
        }
    }
}

/// Refuses an `ADD` with a source that could be a URL.
fn check_add(instruction: &DockerInstruction) -> Result<(), DockerfileError> {
    let mut sources = instruction.operands();
    // The last operand is the destination. A lone one is a JSON list with no spaces, which holds the sources too.
    if sources.len() > 1 {
        sources.pop();
    }
    // Only the engine knows what a variable or an escape will turn out to be.
    if sources.iter().any(|source| source.contains([':', '$', '\\'])) {
        return Err(DockerfileError::AddCouldDownload);
    }
    Ok(())
}

/// One instruction of a Dockerfile, with its continued lines joined.
struct DockerInstruction {
    /// The number of its first line, counted from 1.
    line_number: usize,
    text: String,
}

impl DockerInstruction {
    /// Returns the first word, in upper case.
    fn keyword(&self) -> String {
        self.text.split_whitespace().next().unwrap_or_default().to_uppercase()
    }

    fn flags(&self) -> Vec<&str> {
        self.text.split_whitespace().skip(1).take_while(|word| word.starts_with("--")).collect()
    }

    fn operands(&self) -> Vec<&str> {
        self.text.split_whitespace().skip(1).filter(|word| !word.starts_with("--")).collect()
    }
}

/// Splits a Dockerfile into instructions. Comments are dropped, and with them any directive such as `# escape=`,
/// which would make the engine read the text otherwise than we do.
fn instructions(text: &str) -> Vec<DockerInstruction> {
    let mut instructions: Vec<DockerInstruction> = Vec::new();
    let mut is_continued = false;
    for (line_number, line) in (1..).zip(text.lines()) {
        if line.trim().is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        let before_backslash = line.trim_end().strip_suffix('\\');
        let content = before_backslash.unwrap_or(line);
        match instructions.last_mut() {
            Some(instruction) if is_continued => instruction.text += content,
            _ => instructions.push(DockerInstruction { line_number, text: content.to_owned() }),
        }
        is_continued = before_backslash.is_some();
    }
    instructions.retain(|instruction| !instruction.text.trim().is_empty());
    instructions
}

/// Replaces `$NAME` and `${NAME}` in a word.
fn substitute(word: &str, values: &BTreeMap<String, String>) -> String {
    let mut word = word.to_owned();
    // `$BASE_IMAGE` must be replaced before `$BASE`. In reverse order, each name comes before those it starts with.
    for (name, value) in values.iter().rev() {
        word = word.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value);
    }
    word
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned(text: &str) -> Result<String, String> {
        pin(text, "D", ("tool:latest", "ID"), &BTreeMap::new()).map_err(|error| error.to_string())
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
            // The classic builder knows no here-documents, so it would take their lines for instructions.
            ("FROM tool\nRUN <<EOF\nADD http://a/b c\nEOF", "D:3: `ADD` could download a file"),
            ("FROM 5", "D:1: 5 is not the pinned base, tool:latest"),
            ("FROM scratch", "D: it does not build on tool:latest"),
        ] {
            assert_eq!(pinned(text).unwrap_err(), expected);
        }
    }
}
