//! Canonical JSON (RFC 8785): one spelling for each value, so that every reader of signed bytes
//! sees the same thing.

use std::{cmp::Ordering, fmt, ops::Range};

use serde::{
    Serialize,
    de::{self, DeserializeSeed, MapAccess, SeqAccess},
};

/// The deepest nesting of arrays and objects that canonical text may have here.
pub const MAX_DEPTH: usize = 120;

/// JSON numbers are doubles, which hold no larger integer exactly.
const MAX_INTEGER: u64 = 1 << 53;

/// JSON that has no canonical form with the same meaning.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CanonicalError {
    /// It is not JSON, or an object repeats a key.
    #[error(transparent)]
    Malformed(#[from] serde_json::Error),
    /// Writing it as a double would change an integer.
    #[error("the integer {0} is past 2^53 and would be rounded; write it as a string")]
    Inexact(String),
}

/// Writes a value as canonical JSON.
///
/// # Panics
/// If the value is not JSON: it holds a NaN, an infinity, or a map whose keys are not strings.
pub fn to_string(value: &impl Serialize) -> String {
    serde_json_canonicalizer::to_string(value).expect("the value is plain JSON")
}

/// Rewrites a user's JSON in canonical form. JSON whose meaning that would change is refused.
pub fn respell(json: &str) -> Result<String, CanonicalError> {
    let mut canonical = String::with_capacity(json.len());
    let mut parser = serde_json::Deserializer::from_str(json);
    Respeller(&mut canonical).deserialize(&mut parser)?;
    parser.end()?;
    if let Some(integer) = inexact_integer(json) {
        return Err(CanonicalError::Inexact(integer.to_owned()));
    }
    Ok(canonical)
}

/// Whether `json` is canonical. This allocates next to nothing, because an audit asks it of every event.
pub fn is_canonical(json: &str) -> bool {
    // Canonical text has no control character at all. This fold has no early exit, which lets the compiler
    // look at many bytes at a time.
    let has_control = json.bytes().fold(false, |any, byte| any | (byte < 0x20));
    if has_control {
        return false;
    }
    let mut scanner = CanonicalScanner { rest: json };
    scanner.value(0).is_some() && scanner.rest.is_empty()
}

/// Finds an integer literal that no double can hold. This must read the text, because serde rounds such a number
/// before it shows it.
fn inexact_integer(mut json: &str) -> Option<&str> {
    loop {
        let next = json.find(|c: char| c == '"' || c.is_ascii_digit())?;
        json = &json[next..];
        if json.starts_with('"') {
            // Digits inside a string are not a number, so serde skips the whole string.
            let mut strings = serde_json::Deserializer::from_str(json).into_iter::<de::IgnoredAny>();
            strings.next()?.ok()?;
            json = &json[strings.byte_offset()..];
            continue;
        }
        let (number, rest) = split_number(json);
        let is_integer = number.bytes().all(|byte| byte.is_ascii_digit());
        let is_exact = number.parse().is_ok_and(|integer: u64| integer <= MAX_INTEGER);
        if is_integer && !is_exact {
            return Some(number);
        }
        json = rest;
    }
}

/// Splits `json` after the number that it starts with.
fn split_number(json: &str) -> (&str, &str) {
    let in_number = |byte: &u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
    json.split_at(json.bytes().take_while(in_number).count())
}

/// Consumes canonical text from the front. Each method returns `None` at the first thing that is not canonical.
struct CanonicalScanner<'a> {
    rest: &'a str,
}

impl<'a> CanonicalScanner<'a> {
    fn eat(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.strip_prefix(token)?;
        Some(())
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        match self.rest.as_bytes().first()? {
            b'"' => self.string().map(drop),
            b't' => self.eat("true"),
            b'f' => self.eat("false"),
            b'n' => self.eat("null"),
            b'[' | b'{' if depth == MAX_DEPTH => None,
            b'[' => self.list("]", |scanner| scanner.value(depth + 1)),
            b'{' => self.object(depth),
            _ => self.number(),
        }
    }

    /// Consumes an object. Its keys must rise strictly, which also rules out a key that is there twice.
    fn object(&mut self, depth: usize) -> Option<()> {
        let mut previous_key = None;
        self.list("}", |scanner| {
            let key = scanner.string()?;
            if let Some(previous_key) = previous_key
                && compare_keys(previous_key, key)? != Ordering::Less
            {
                return None;
            }
            previous_key = Some(key);
            scanner.eat(":")?;
            scanner.value(depth + 1)
        })
    }

    /// Consumes an opening bracket, items that commas separate, and the bracket `close`.
    fn list(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.rest = &self.rest[1..];
        if !self.rest.starts_with(close) {
            item(self)?;
            while self.eat(",").is_some() {
                item(self)?;
            }
        }
        self.eat(close)
    }

    /// Consumes a string, and returns it with its quotes and escapes.
    fn string(&mut self) -> Option<&'a str> {
        let start = self.rest;
        self.eat("\"")?;
        loop {
            let special = memchr::memchr2(b'"', b'\\', self.rest.as_bytes())?;
            let escape_length = match &self.rest.as_bytes()[special..] {
                [b'"', ..] => {
                    self.rest = &self.rest[special + 1..];
                    return Some(&start[..start.len() - self.rest.len()]);
                }
                [b'\\', b'"' | b'\\' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                // The long form is allowed only for the control characters that have no short escape.
                [b'\\', b'u', b'0', b'0', b'0', b'0'..=b'7' | b'b' | b'e' | b'f', ..]
                | [b'\\', b'u', b'0', b'0', b'1', b'0'..=b'9' | b'a'..=b'f', ..] => 6,
                _ => return None,
            };
            self.rest = &self.rest[special + escape_length..];
        }
    }

    fn number(&mut self) -> Option<()> {
        let (number, rest) = split_number(self.rest);
        self.rest = rest;

        // Nearly every number in an event is a short integer, which is canonical as it stands.
        let has_no_leading_zero = matches!(number.as_bytes(), [b'0'] | [b'1'..=b'9', ..]);
        if has_no_leading_zero && number.len() <= 15 && number.bytes().all(|byte| byte.is_ascii_digit()) {
            return Some(());
        }

        // Any other number is canonical if writing its value gives the same text.
        let value: f64 = number.parse().ok()?;
        if value.is_finite() && to_string(&value) == number { Some(()) } else { None }
    }
}

/// Orders two quoted keys by their UTF-16 code units, as RFC 8785 demands.
fn compare_keys(a: &str, b: &str) -> Option<Ordering> {
    let is_plain = |key: &str| key.bytes().all(|byte| byte.is_ascii() && byte != b'\\');
    if is_plain(a) && is_plain(b) {
        // ASCII sorts alike in bytes and in UTF-16. The closing quotes must not take part.
        return Some(a[..a.len() - 1].cmp(&b[..b.len() - 1]));
    }
    let a: String = serde_json::from_str(a).ok()?;
    let b: String = serde_json::from_str(b).ok()?;
    Some(a.encode_utf16().cmp(b.encode_utf16()))
}

/// Adds the canonical form of a value to a text as that value is parsed. A tree of the value could take a hundred
/// times the room of its text.
struct Respeller<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for Respeller<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Defines visitor methods that add a scalar.
macro_rules! add_scalars {
    ($($method:ident($scalar:ty)),*) => {
        $(fn $method<E>(self, scalar: $scalar) -> Result<(), E> {
            self.0.push_str(&to_string(&scalar));
            Ok(())
        })*
    };
}

impl<'de> de::Visitor<'de> for Respeller<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    add_scalars! { visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str) }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.0.push_str("null");
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let text = self.0;
        text.push('[');
        while items.next_element_seed(Respeller(text))?.is_some() {
            text.push(',');
        }
        close(text, ']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        // The members are written as they come, and then put in the order of their keys.
        let mut unsorted = String::new();
        let mut members: Vec<(String, Range<usize>)> = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            let start = unsorted.len();
            map.next_value_seed(Respeller(&mut unsorted))?;
            members.push((key, start..unsorted.len()));
        }
        members.sort_unstable_by(|(a, _), (b, _)| a.encode_utf16().cmp(b.encode_utf16()));
        // serde_json alone would keep the last value in silence.
        if let Some([(key, _), _]) = members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(de::Error::custom(format_args!("the key {key:?} appears twice")));
        }

        let text = self.0;
        text.push('{');
        for (key, value) in members {
            text.extend([&to_string(&key), ":", &unsorted[value], ","]);
        }
        close(text, '}');
        Ok(())
    }
}

/// Ends a list, each item of which is followed by a comma.
fn close(text: &mut String, bracket: char) {
    if text.ends_with(',') {
        text.pop();
    }
    text.push(bracket);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    #[test]
    fn respelling_refuses_to_lose_anything() {
        let refusal = |json| respell(json).unwrap_err().to_string();
        assert!(refusal(r#"{"a":[{"b":1,"b":2}]}"#).contains(r#""b" appears twice"#));
        assert!(refusal("[-9007199254740993]").contains("9007199254740993 is past 2^53"));
        assert!(refusal(r#"["\"", 123456789012345678901234567890]"#).contains("past 2^53"));
        assert_eq!(
            respell(r#"[9007199254740992, "9007199254740993", 0.12345678901234567890, 1E30]"#).unwrap(),
            r#"[9007199254740992,"9007199254740993",0.12345678901234568,1e+30]"#
        );
    }

    #[test]
    fn other_spellings_are_not_canonical() {
        #[rustfmt::skip]
        let spellings = [
            "", " 1", "1 ", "01", "-0", "1.0", "1e3", "+1", "9007199254740993", "[1,]", "[", "nul",
            r#"{"b":1,"a":2}"#, r#"{"a":1,"a":1}"#, r#"{"a!":1,"a":1}"#, r#"{"a" :1}"#, "{1:1}",
            r#""\u0041""#, r#""\u000a""#, r#""\u001F""#, r#""\/""#, "\"\n\"", r#""a"#,
            "{\"\u{fb33}\":1,\"\u{1f602}\":1}",
        ];
        for json in spellings {
            assert!(!is_canonical(json), "{json}");
        }
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(is_canonical(&nested(MAX_DEPTH)));
        assert!(!is_canonical(&nested(MAX_DEPTH + 1)));
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let text = || "[\\x00-\\x22\\\\a-c\\x7fé\u{fb33}\u{1f602}]{0,3}";
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i32>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            text().prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 24, 5, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::vec((text(), inner), 0..5).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #[test]
        fn the_scanner_agrees_with_the_writer(value in any_json(), at: prop::sample::Index, byte in 0..128u8) {
            let json = to_string(&value);
            prop_assert!(is_canonical(&json), "{json}");

            let mut edited = json.into_bytes();
            *at.get_mut(&mut edited) = byte;
            if let Ok(edited) = String::from_utf8(edited) {
                let rewritten = serde_json::from_str::<Value>(&edited).map(|value| to_string(&value));
                prop_assert_eq!(is_canonical(&edited), rewritten.is_ok_and(|json| json == edited));
            }
        }
    }
}
