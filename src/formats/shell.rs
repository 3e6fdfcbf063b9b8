//! Finds the pipes and the background work in a script for a POSIX shell.
//!
//! The result is used to rewrite a script, so a wrong answer would break a user's stage. The scanner therefore
//! follows only the grammar that all shells share, and gives up on anything else: `case`, and the extensions of bash.

use std::ops::Range;

/// Deeper nesting is given up on, so that no script can use up the stack.
const DEEPEST_NESTING: usize = 64;

/// What a script does that its exit code says nothing about.
#[derive(Default)]
pub struct ScriptOutline {
    /// Where each command stands that writes into a pipe. One may lie inside another.
    pub piped: Vec<Range<usize>>,
    /// Where each list of commands stands that is started with `&`.
    pub background: Vec<Range<usize>>,
}

/// Returns `None` if the script has syntax that the scanner does not follow.
pub fn outline(script: &str) -> Option<ScriptOutline> {
    let mut scanner = ShellScanner {
        text: script,
        at: 0,
        depth: 0,
        here_documents: Vec::new(),
        found: ScriptOutline::default(),
    };
    scanner.commands()?;
    // The commands end early only at a `)` that closes nothing.
    (scanner.at >= script.len()).then_some(scanner.found)
}

struct ShellScanner<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    /// The here-documents whose bodies start at the next line.
    here_documents: Vec<HereDocument>,
    found: ScriptOutline,
}

struct HereDocument {
    delimiter: String,
    strips_tabs: bool,
}

/// Where the scanner stands in a list of commands.
#[derive(Default)]
struct ListPosition {
    /// Where the present command starts. It is `None` between two commands.
    start: Option<usize>,
    /// The present command has a word already, so that no later word is a reserved one.
    has_word: bool,
    /// Where the commands start that pipes, `&&` and `||` have joined to the present one.
    chain_start: Option<usize>,
    /// The compound commands that are still open.
    open: Vec<OpenCompound>,
    /// A `for` has been read, and not yet its `do`.
    awaits_do: bool,
}

/// Where a compound command starts, and the chain that it is part of.
struct OpenCompound {
    start: usize,
    chain_start: Option<usize>,
}

impl ListPosition {
    fn end_command(&mut self) {
        self.chain_start = self.chain_start.or(self.start.take());
        self.has_word = false;
    }

    /// Ends the present command and those that are joined to it. Returns where the first of them starts.
    fn end_chain(&mut self) -> Option<usize> {
        self.end_command();
        self.chain_start.take()
    }

    /// Takes a word that starts at `at`.
    fn add_word(&mut self, word: &str, at: usize) -> Option<()> {
        if self.has_word {
            // `for name do` needs no separator, and is rare.
            return if self.awaits_do && word == "do" { None } else { Some(()) };
        }
        match word {
            "case" | "[[" | "function" | "select" | "coproc" | "time" | "alias" => return None,
            "if" | "while" | "until" | "{" | "for" => {
                self.open
                    .push(OpenCompound { start: self.start.unwrap_or(at), chain_start: self.chain_start });
                self.end_chain();
                self.awaits_do = word == "for";
            }
            "then" | "elif" | "else" | "do" => {
                self.end_chain();
                self.awaits_do = false;
            }
            "!" => {
                self.chain_start.get_or_insert(at);
            }
            "fi" | "done" | "}" => {
                let compound = self.open.pop()?;
                self.start = Some(compound.start);
                self.chain_start = compound.chain_start;
            }
            _ => {
                self.start.get_or_insert(at);
                self.has_word = true;
            }
        }
        Some(())
    }
}

impl<'a> ShellScanner<'a> {
    fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }

    /// Passes over `token` if it comes next, and says whether it did.
    fn skip(&mut self, token: &str) -> bool {
        let is_next = self.rest().starts_with(token.as_bytes());
        if is_next {
            self.at += token.len();
        }
        is_next
    }

    fn skip_blanks(&mut self) {
        while self.skip(" ") || self.skip("\t") || self.skip("\\\n") {}
    }

    /// Passes over the rest of the line, but not its end, and returns it.
    fn rest_of_line(&mut self) -> &'a [u8] {
        let line = self.rest().split(|&byte| byte == b'\n').next().unwrap_or_default();
        self.at += line.len();
        line
    }

    /// Scans commands up to the end of the text, or up to a `)` that none of them has opened.
    fn commands(&mut self) -> Option<()> {
        let mut list = ListPosition::default();
        loop {
            self.skip_blanks();
            let here = self.at;
            match self.rest() {
                [] | [b')', ..] => return list.open.is_empty().then_some(()),
                [b';', b';', ..] | [b'&', b'>', ..] | [b'|', b'&', ..] | [b'(', b'(', ..] => return None,
                [b'#', ..] => {
                    self.rest_of_line();
                }
                [b'\n', ..] => {
                    self.at += 1;
                    self.here_document_bodies()?;
                    // After an operator, the chain goes on in the next line.
                    if list.start.is_some() {
                        list.end_chain();
                    }
                }
                [b'&', b'&', ..] | [b'|', b'|', ..] => {
                    self.at += 2;
                    list.end_command();
                }
                [b';', ..] => {
                    self.at += 1;
                    list.end_chain();
                }
                [b'&', ..] => {
                    self.at += 1;
                    self.found.background.push(list.end_chain()?..here);
                }
                [b'|', ..] => {
                    self.at += 1;
                    self.found.piped.push(list.start?..here);
                    list.end_command();
                }
                [b'(', ..] => self.parentheses(&mut list)?,
                [b'<' | b'>', ..] => {
                    self.redirection()?;
                    list.start.get_or_insert(here);
                    list.has_word = true;
                }
                _ => list.add_word(self.word()?, here)?,
            }
        }
    }

    /// Scans a subshell, or the `()` of a function's definition.
    fn parentheses(&mut self, list: &mut ListPosition) -> Option<()> {
        list.start.get_or_insert(self.at);
        self.at += 1;
        if !list.has_word {
            return self.enclosed_commands();
        }
        list.has_word = false;
        self.skip_blanks();
        self.skip(")").then_some(())
    }

    /// Scans commands and the `)` after them.
    fn enclosed_commands(&mut self) -> Option<()> {
        self.nested(Self::commands)?;
        self.skip(")").then_some(())
    }

    fn nested(&mut self, scan: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        self.depth += 1;
        if self.depth > DEEPEST_NESTING {
            return None;
        }
        scan(self)?;
        self.depth -= 1;
        Some(())
    }

    /// Scans an operator of redirection, and the word after it.
    fn redirection(&mut self) -> Option<()> {
        let operators = ["<<<", "<<-", "<<", "<&", "<>", ">>", ">&", ">|", "<", ">"];
        let operator = operators.into_iter().find(|operator| self.skip(operator))?;
        self.skip_blanks();
        let word = self.word()?;
        if word.is_empty() {
            return None;
        }
        if matches!(operator, "<<" | "<<-") {
            let delimiter = word.replace(['\'', '"', '\\'], "");
            self.here_documents.push(HereDocument { delimiter, strips_tabs: operator == "<<-" });
        }
        Some(())
    }

    fn here_document_bodies(&mut self) -> Option<()> {
        for document in std::mem::take(&mut self.here_documents) {
            loop {
                let mut line = self.rest_of_line();
                let has_more = self.skip("\n");
                while document.strips_tabs && line.starts_with(b"\t") {
                    line = &line[1..];
                }
                if line == document.delimiter.as_bytes() {
                    break;
                }
                if !has_more {
                    return None;
                }
            }
        }
        Some(())
    }

    fn word(&mut self) -> Option<&'a str> {
        let start = self.at;
        while let Some(byte) = self.rest().first() {
            match byte {
                b' ' | b'\t' | b'\n' | b';' | b'&' | b'|' | b'(' | b')' | b'<' | b'>' => break,
                b'$' if self.rest().starts_with(b"$'") => return None,
                b'\'' => self.single_quotes()?,
                b'"' => self.enclosed_text("\"", "\"")?,
                _ => self.expansion_or_byte()?,
            }
        }
        self.text.get(start..self.at)
    }

    fn single_quotes(&mut self) -> Option<()> {
        let length = self.rest()[1..].iter().position(|&byte| byte == b'\'')?;
        self.at += length + 2;
        Some(())
    }

    /// Scans text from `opening` to `closing`, in which only backslashes and expansions have a meaning.
    fn enclosed_text(&mut self, opening: &str, closing: &str) -> Option<()> {
        self.at += opening.len();
        self.nested(|scanner| {
            while !scanner.skip(closing) {
                match (opening, scanner.rest().first()?) {
                    ("${", b'"') => scanner.enclosed_text("\"", "\"")?,
                    // Whether this is a quote depends on the operator, and on the quotes around the expansion.
                    ("${", b'\'') => return None,
                    ("(", b'(') => scanner.enclosed_text("(", ")")?,
                    _ => scanner.expansion_or_byte()?,
                }
            }
            Some(())
        })
    }

    fn expansion_or_byte(&mut self) -> Option<()> {
        match self.rest() {
            [b'\\', _, ..] | [b'$', b'$', ..] => self.at += 2,
            [b'$', b'(', b'(', ..] => {
                self.at += 1;
                self.enclosed_text("(", ")")?;
            }
            [b'$', b'(', ..] => {
                self.at += 2;
                self.enclosed_commands()?;
            }
            [b'$', b'{', ..] => self.enclosed_text("${", "}")?,
            [b'`', inside @ ..] => {
                let length = inside.iter().position(|&byte| byte == b'`')?;
                // A pipe between backquotes could not be rewritten without quoting it anew.
                if inside[..length].iter().any(|byte| matches!(byte, b'|' | b'\\')) {
                    return None;
                }
                self.at += length + 2;
            }
            _ => self.at += 1,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn piped(script: &str) -> Option<Vec<&str>> {
        Some(outline(script)?.piped.into_iter().map(|range| script[range].trim()).collect())
    }

    #[test]
    fn each_command_before_a_pipe_is_found() {
        for (script, expected) in [
            ("a | b 2>&1 | c", &["a", "b 2>&1"][..]),
            ("x && ! A=1 a <f | b || c; d &", &["A=1 a <f"]),
            ("a |\n b # c | d\ne \\\n f | g", &["a", "e \\\n f"]),
            ("if a | b; then c | d; fi >f | e", &["a", "c", "if a | b; then c | d; fi >f"]),
            ("for n in 1 2; do a $n | b; done | c", &["a $n", "for n in 1 2; do a $n | b; done"]),
            ("f() { a | b; }; (c; d) | f", &["a", "(c; d)"]),
            ("echo \"n=$(a ')' | b)\" done | c", &["a ')'", "echo \"n=$(a ')' | b)\" done"]),
            ("cat <<'E' | a\nb | c\nE\nd | e", &["cat <<'E'", "d"]),
            ("a '|' \"|\" \\| ${x:-y|z} $((1|(2))) >| f", &[]),
        ] {
            assert_eq!(piped(script).unwrap(), expected, "{script}");
        }
    }

    #[test]
    fn syntax_that_is_not_followed_is_given_up_on() {
        for script in [
            "case $x in a|b) c;; esac",
            "[[ a =~ b|c ]]",
            "a <(b | c)",
            "ls @(a|b)",
            "x=`a | b`",
            "for x do a | b; done",
            "a 'b | c",
            "if a | b; then c",
            "a ) | b",
            "| a",
            &"$(".repeat(10_000),
        ] {
            assert_eq!(piped(script), None, "{script}");
        }
    }

    #[test]
    fn only_a_lone_ampersand_starts_background_work() {
        let background = |script: &'static str| -> Vec<&str> {
            outline(script).unwrap().background.into_iter().map(|range| script[range].trim()).collect()
        };
        assert_eq!(background("(a) & b"), ["(a)"]);
        assert_eq!(background("a 2>&1 && b '&'"), [""; 0]);
        assert_eq!(background("a\n! b |\n c && { d & e; } >f & g"), ["d", "! b |\n c && { d & e; } >f"]);
    }

    proptest! {
        #[test]
        fn any_text_is_scanned_to_ranges_of_whole_characters(script in r#"([ \n|&;()<>{}$'"`\\#äa]|if |fi|<<a){0,24}"#) {
            // Slicing panics on a range that is out of order, or ends inside a character.
            let commands = piped(&script).unwrap_or_default();
            prop_assert!(commands.len() <= script.matches('|').count());
        }
    }
}
