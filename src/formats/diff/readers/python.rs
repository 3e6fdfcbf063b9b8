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
        pointer,
    },
    fault::{Malformed, ReadFault, ReadLimit, ReadResult, ensure},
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
    match tree(file.blob, file.terms.version, &mut packaging) {
        Ok(mut root) => {
            pointer::set_aside_all(&mut root, file.terms, &mut packaging);
            // With this body, a pickled array can be compared with one in any other file of tensors.
            let document = ContentDocument::new("pickle", ContentBody::Tensors(root), packaging);
            Ok(ContentDocument { has_pointers: true, ..document })
        }
        // A few objects that all refer to one another, as those of a figure do, stand for a vast tree.
        Err(ReadFault::Stop(error)) if matches!(error.fact(), Some(ReadLimit::PickleSize)) => {
            Err(Malformed::TooManyValues.into())
        }
        Err(fault) => Err(fault),
    }
}

/// Reads the pickle that must be all of `blob`.
pub fn tree(blob: &Blob, version: ContentVersion, packaging: &mut Packaging) -> ReadResult<ContentNode> {
    let mut source = PickleSource::of(blob, version);
    let pickle = Pickle::read(&mut source)?;
    ensure(source.position() == blob.len(), Malformed::TrailingBytes)?;
    Ok(tree::build(&pickle, blob, BTreeMap::new(), packaging)?.root)
}
