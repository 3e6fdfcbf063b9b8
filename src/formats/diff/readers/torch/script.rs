//! Puts the constants in the code of a TorchScript module into one order. PyTorch writes them in an order that comes
//! from Python's hash seed.

use crate::formats::{
    diff::{
        document::{ContentFields, ContentNode},
        lazy_blob::LazyBlob,
    },
    fault::ReadResult,
};

/// Longer code is compared as it is.
const LONGEST_CODE_BYTES: u64 = 16 << 20;

pub fn sort_constants(files: &mut ContentFields) -> ReadResult<()> {
    for (name, node) in files {
        let ContentNode::File(member) = node else { continue };
        if !name.starts_with("code/") || !name.ends_with(".py") || member.source.len()? > LONGEST_CODE_BYTES {
            continue;
        }
        let blob = member.source.open()?;
        let Ok(code) = String::from_utf8(blob.head(LONGEST_CODE_BYTES)?) else { continue };
        member.source = LazyBlob::Slice(blob.unpack(sorted(&code).as_bytes())?);
    }
    Ok(())
}

fn sorted(code: &str) -> String {
    let mut lines: Vec<&str> = code.split_inclusive('\n').collect();
    for run in lines.chunk_by_mut(|a, b| constant_name(a).is_some() && constant_name(b).is_some()) {
        // The sort is stable, so the last of two lines with one name stays the last.
        run.sort_by_key(|line| constant_name(line));
    }
    lines.concat()
}

/// Returns the name in a line of a class such as `  eps : Final[float] = 0.1`.
fn constant_name(line: &str) -> Option<&str> {
    let (name, _) = line.strip_suffix('\n')?.strip_prefix("  ")?.split_once(" : Final[")?;
    if name.contains(' ') { None } else { Some(name) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_constants_of_one_class_change_places() {
        let code =
            "  b : Final[int] = 1\n  a : Final[int] = 2\nclass B:\n  0 : Final[int] = 3\n    y()\n    x()\n";
        let expected =
            "  a : Final[int] = 2\n  b : Final[int] = 1\nclass B:\n  0 : Final[int] = 3\n    y()\n    x()\n";
        assert_eq!(sorted(code), expected);
    }
}
