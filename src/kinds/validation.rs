//! The checks of settings that several kinds share.

use super::parse_pin;
use crate::{base::settings::Invalid, store::objects::Pattern};

/// Returns the refusal of the setting `key`.
pub fn invalid(key: &'static str, message: impl ToString) -> Invalid {
    Invalid { key, message: message.to_string() }
}

/// Refuses a pin that is given and is not a SHA-256.
pub fn check_pin_spelling(key: &'static str, pin: Option<&str>) -> Result<(), Invalid> {
    if let Some(pin) = pin {
        parse_pin(pin).map_err(|error| invalid(key, error))?;
    }
    Ok(())
}

/// Refuses a list of file patterns of which one is malformed.
pub fn check_patterns(key: &'static str, patterns: &[String]) -> Result<(), Invalid> {
    for pattern in patterns {
        Pattern::new(pattern).map_err(|error| invalid(key, error))?;
    }
    Ok(())
}

/// Refuses a list of names that is empty, or has one twice.
pub fn check_names<'a>(
    key: &'static str,
    names: impl IntoIterator<Item = &'a String>,
) -> Result<(), Invalid> {
    let names: Vec<&String> = names.into_iter().collect();
    if names.is_empty() {
        return Err(invalid(key, format!("`{key}` is empty")));
    }
    if let Some(name) = repeated(&names) {
        return Err(invalid(key, format!("`{key}` has {name} twice")));
    }
    Ok(())
}

/// Returns the first item that equals an earlier one.
pub fn repeated<T: PartialEq>(items: &[T]) -> Option<&T> {
    for (position, item) in items.iter().enumerate() {
        if items[..position].contains(item) {
            return Some(item);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_must_be_given_and_distinct() {
        let names = ["a", "b", "b", "a"].map(String::from);
        assert!(check_names("sensors", &names[..2]).is_ok());
        assert_eq!(check_names("sensors", &names[..0]).unwrap_err().message, "`sensors` is empty");
        assert_eq!(check_names("sensors", &names).unwrap_err().message, "`sensors` has b twice");
    }

    #[test]
    fn a_pin_may_be_absent_but_not_malformed() {
        assert!(check_pin_spelling("sha256", None).is_ok());
        assert_eq!(check_pin_spelling("sha256", Some("abc")).unwrap_err().key, "sha256");
    }
}
