//! Helps serde to write JSON whose bytes users rely on.

use serde::{Serialize, Serializer, ser::Error as _};

/// Writes a value with the keys of all its objects in alphabetical order, whatever the order of its fields. Name
/// it in `#[serde(serialize_with)]`.
pub fn sorted<S: Serializer>(value: &impl Serialize, serializer: S) -> Result<S::Ok, S::Error> {
    // A `Value` keeps its keys in a sorted map.
    let value = serde_json::to_value(value).map_err(S::Error::custom)?;
    value.serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize)]
    struct Inner {
        zebra: u8,
        apple: u8,
    }

    #[derive(Serialize)]
    struct Outer {
        #[serde(serialize_with = "sorted")]
        items: Vec<Inner>,
    }

    #[test]
    fn keys_are_sorted_at_every_depth() {
        let outer = Outer { items: vec![Inner { zebra: 1, apple: 2 }] };
        assert_eq!(serde_json::to_string(&outer).unwrap(), r#"{"items":[{"apple":2,"zebra":1}]}"#);
    }
}
