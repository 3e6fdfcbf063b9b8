//! Opens a pickle that is a file by itself, as `pickle.dump` and `joblib.dump` write it. Its values are content, and
//! the arrays among them are tensors. The protocol, and which values are shared, are packaging.

use std::collections::BTreeMap;

use ledger_schema::ContentVersion;

use super::{
    SniffedFile,
    pickle::{Pickle, PickleSource},
    torch::tree,
};
use crate::formats::{
    blob::Blob,
    diff::{
        document::{ContentBody, ContentDocument, ContentNode},
        packaging::Packaging,
    },
    fault::{Malformed, ReadResult, ensure},
    pickle_opcodes as op,
};

pub fn may_start(file: SniffedFile<'_>) -> bool {
    // Protocols 0 and 1 have no mark, and a short text such as `N.` is a pickle by chance.
    matches!(file.head, [op::PROTO, 2..=5, ..]) || super::names_pickle(file.name, file.terms.version)
}

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let mut packaging = Packaging::default();
    match file.head {
        [op::PROTO, protocol, ..] => packaging.note("protocol", "", protocol),
        _ => packaging.note("protocol", "", "0 or 1"),
    }
    let root = tree(file.blob, file.terms.version, &mut packaging)?;
    Ok(ContentDocument::new("pickle", ContentBody::Tensors(root), packaging))
}

/// Reads the pickle that must be all of `blob`.
pub fn tree(blob: &Blob, version: ContentVersion, packaging: &mut Packaging) -> ReadResult<ContentNode> {
    let mut source = PickleSource::of(blob, version);
    let pickle = Pickle::read(&mut source)?;
    ensure(source.position() == blob.len(), Malformed::TrailingBytes)?;
    Ok(tree::build(&pickle, blob, BTreeMap::new(), packaging)?.root)
}
