//! Reads the values that protocol 0 writes as lines of text.

use super::PickleItem;

/// Reads the line of `INT` or `LONG`.
pub fn integer(line: &[u8]) -> Option<PickleItem> {
    let text = str::from_utf8(line).ok()?;
    let digits = text.strip_suffix('L').unwrap_or(text);
    match (text, digits.parse()) {
        ("00", _) => Some(PickleItem::Constant("False")),
        ("01", _) => Some(PickleItem::Constant("True")),
        (_, Ok(number)) => Some(PickleItem::Integer(number)),
        // One that is too long for an `i128` is compared as it is written.
        (_, Err(_)) => Some(PickleItem::Bytes([b"integer ", digits.as_bytes()].concat())),
    }
}

pub fn number<T: std::str::FromStr>(line: &[u8]) -> Option<T> {
    str::from_utf8(line).ok()?.parse().ok()
}

/// Reads the line of `UNICODE`. It is Latin-1, in which only `\u` and `\U` start an escape.
pub fn unicode(mut line: &[u8]) -> Option<String> {
    let mut text = String::new();
    loop {
        let (code, rest) = match line {
            [] => return Some(text),
            [b'\\', b'u', rest @ ..] => hex(rest, 4)?,
            [b'\\', b'U', rest @ ..] => hex(rest, 8)?,
            [byte, rest @ ..] => (u32::from(*byte), rest),
        };
        text.push(char::from_u32(code)?);
        line = rest;
    }
}

/// Reads the line of `STRING`, which is Python 2's `repr` of a string.
pub fn string(line: &[u8]) -> Option<Vec<u8>> {
    let ([b'\'', inside @ .., b'\''] | [b'"', inside @ .., b'"']) = line else { return None };
    let mut line = inside;
    let mut bytes = Vec::new();
    loop {
        let (code, rest) = match line {
            [] => return Some(bytes),
            [b'\\', b'x', rest @ ..] => hex(rest, 2)?,
            [b'\\', b'n', rest @ ..] => (b'\n'.into(), rest),
            [b'\\', b'r', rest @ ..] => (b'\r'.into(), rest),
            [b'\\', b't', rest @ ..] => (b'\t'.into(), rest),
            [b'\\', byte @ (b'\\' | b'\'' | b'"'), rest @ ..] => (u32::from(*byte), rest),
            [b'\\', ..] => return None,
            [byte, rest @ ..] => (u32::from(*byte), rest),
        };
        bytes.push(code as u8);
        line = rest;
    }
}

/// Reads a number of so many hex digits, and returns it with what follows.
fn hex(text: &[u8], digits: usize) -> Option<(u32, &[u8])> {
    let (number, rest) = text.split_at_checked(digits)?;
    Some((u32::from_str_radix(str::from_utf8(number).ok()?, 16).ok()?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_and_unknown_ones_are_refused() {
        assert_eq!(unicode(b"\xe9\\u000a\\U0001f600\\n").unwrap(), "é\n😀\\n");
        assert_eq!(string(br"'a\x00\n\\\''").unwrap(), b"a\0\n\\'");
        assert!(string(br"'\101'").is_none() && unicode(br"\u12").is_none());
    }
}
