//! Tells which quotes are open at the end of the first part of a shell script.
//!
//! Unlike [`super::shell`], this never gives up, and may be wrong about an unusual script. A caller must therefore
//! write only what is harmless in any quotes.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ShellQuoting {
    Unquoted,
    Single,
    Double,
    /// The body of a here-document in which the shell expands variables.
    ExpandedDocument,
    /// The body of a here-document that the shell leaves as it is.
    LiteralDocument,
    /// Arithmetic, `${…}` or `$'…'`, where text is not safe in every shell.
    Evaluated,
}

/// Something that has been opened, with the text that closes it.
struct OpenQuote {
    quoting: ShellQuoting,
    closing: &'static str,
}

struct AwaitedDocument {
    delimiter: String,
    quoting: ShellQuoting,
}

pub fn quoting_after(script: &str) -> ShellQuoting {
    use ShellQuoting::{Double, Evaluated, Single, Unquoted};
    let mut open: Vec<OpenQuote> = Vec::new();
    let mut documents = Vec::new();
    let mut rest = script;
    let mut starts_word = true;
    while let Some(first) = rest.chars().next() {
        let quoting = open.last().map_or(Unquoted, |innermost| innermost.quoting);
        let mut length = first.len_utf8();
        if let Some(innermost) = open.pop_if(|innermost| rest.starts_with(innermost.closing)) {
            length = innermost.closing.len();
        } else if quoting == Single {
            // Nothing has a meaning between single quotes.
        } else if first == '\\' {
            length += rest[1..].chars().next().map_or(0, char::len_utf8);
        } else if quoting == Unquoted && first == '#' && starts_word {
            length = rest.find('\n').unwrap_or(rest.len());
        } else if quoting == Unquoted && rest.starts_with("<<<") {
            length = 3;
        } else if quoting == Unquoted && rest.starts_with("<<") {
            let (document, used) = AwaitedDocument::announced_by(rest);
            documents.push(document);
            length = used;
        } else if quoting == Unquoted && first == '\n' {
            for document in std::mem::take(&mut documents) {
                match document.length_in(&rest[length..]) {
                    Some(body_length) => length += body_length,
                    None => return document.quoting,
                }
            }
        } else {
            let anywhere = [
                ("$((", Evaluated, "))"),
                ("$(", Unquoted, ")"),
                ("${", Evaluated, "}"),
                ("`", Unquoted, "`"),
            ];
            let outside_quotes: &[_] = match quoting {
                Unquoted => &[
                    ("$'", Evaluated, "'"),
                    ("((", Evaluated, "))"),
                    ("(", Unquoted, ")"),
                    ("'", Single, "'"),
                    ("\"", Double, "\""),
                ],
                Evaluated => &[("(", Evaluated, ")")],
                _ => &[],
            };
            let opener =
                anywhere.iter().chain(outside_quotes).find(|(opening, ..)| rest.starts_with(opening));
            if let Some(&(opening, quoting, closing)) = opener {
                open.push(OpenQuote { quoting, closing });
                length = opening.len();
            }
        }
        starts_word = first.is_whitespace() || ";&|(".contains(first);
        rest = &rest[length..];
    }
    open.last().map_or(Unquoted, |innermost| innermost.quoting)
}

impl AwaitedDocument {
    /// Reads the `<<` that `text` starts with, and its word. Also returns how many bytes those are.
    fn announced_by(text: &str) -> (Self, usize) {
        let after_operator = text[2..].trim_start_matches('-').trim_start_matches([' ', '\t']);
        let word = after_operator
            .split(|c: char| c.is_whitespace() || ";&|<>()".contains(c))
            .next()
            .unwrap_or_default();
        let delimiter = word.replace(['\'', '"', '\\'], "");
        let quoting =
            if delimiter == word { ShellQuoting::ExpandedDocument } else { ShellQuoting::LiteralDocument };
        (Self { delimiter, quoting }, text.len() - after_operator.len() + word.len())
    }

    /// Returns the length of the body that `text` starts with, or `None` if it has not ended.
    fn length_in(&self, text: &str) -> Option<usize> {
        let mut length = 0;
        for line in text.split_inclusive('\n') {
            length += line.len();
            if line.trim_start_matches('\t').strip_suffix('\n') == Some(&self.delimiter) {
                return Some(length);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::{ShellQuoting::*, *};

    #[test]
    fn the_innermost_open_quote_counts() {
        for (script, expected) in [
            ("a 'b\"' \"c'\" \\' ", Unquoted),
            ("a 'b\\", Single),
            ("a \"b \\\" $(c ')') ", Double),
            ("a \"$(b ", Unquoted),
            ("a \"$(b '", Single),
            ("# it's\na $# ", Unquoted),
            ("a $((1 + (2)) ", Evaluated),
            ("a $((1 << 2)) ${b:-c} <<< ", Unquoted),
            ("a <<E\nit's ", ExpandedDocument),
            ("a <<-'E' | b\n\tc ", LiteralDocument),
            ("a <<E\nit's\nE\nb ", Unquoted),
        ] {
            assert_eq!(quoting_after(script), expected, "{script}");
        }
    }
}
