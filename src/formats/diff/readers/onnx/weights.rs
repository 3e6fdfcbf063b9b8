//! Brings a model's external weights into a comparison. A file of weights has no header, so only its model can say
//! which tensors it holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
};

use super::{FIRST_BYTE, GraphReader};
use crate::{
    base::os::files,
    formats::{
        blob::Blob,
        diff::{
            document::{self, ContentDocument, ContentFields, ContentNode},
            element::ElementType,
            lazy_blob::LazyBlob,
            tensor::TensorView,
        },
        fault::{Malformed, ReadFault, ReadResult, ensure},
        onnx::tensor::is_inside_folder,
    },
};

/// A longer gap between tensors is not taken for padding.
const LONGEST_PADDING_BYTES: u64 = 1 << 20;

/// A tensor that lies in a file beside its model.
pub struct ExternalTensor {
    pub name: String,
    /// The path of that file, from the model's folder.
    pub file: String,
    /// Where the tensor starts in that file, in bytes.
    pub offset: u64,
    pub element_type: ElementType,
    pub shape: Vec<u64>,
}

impl ExternalTensor {
    /// Returns the tensor as it lies in `storage`, which has the bytes of its file.
    pub fn view(&self, storage: LazyBlob) -> ReadResult<TensorView> {
        TensorView::new(self.element_type.clone(), self.shape.clone(), None, storage, self.offset)
    }
}

pub struct ModelWithWeights {
    /// The model, with the values of its external tensors as content.
    pub document: ContentDocument,
    pub weight_files: Vec<PathBuf>,
}

/// Opens a model together with the weights that it keeps beside it. Returns `None` for any file that is not a model
/// with external weights.
pub fn with_weights(path: &Path) -> ReadResult<Option<ModelWithWeights>> {
    let source = LazyBlob::Path(path.to_owned());
    let names: BTreeSet<String> = external_tensors(&source)?.into_iter().map(|tensor| tensor.file).collect();
    if names.is_empty() {
        return Ok(None);
    }
    ensure(names.iter().all(|name| is_inside_folder(name)), Malformed::WeightsOutside)?;

    let folder = files::parent(path);
    let mut reader = GraphReader { folder: Some(folder), ..GraphReader::default() };
    let document = reader.model(&source.open()?)?;
    let weight_files = names.iter().map(|name| folder.join(name)).collect();
    Ok(Some(ModelWithWeights { document, weight_files }))
}

/// Returns the external tensors of a model. A file that is no model has none.
fn external_tensors(model: &LazyBlob) -> ReadResult<Vec<ExternalTensor>> {
    if model.head(1)? != [FIRST_BYTE] {
        return Ok(Vec::new());
    }
    let mut reader = GraphReader::default();
    match model.open().and_then(|blob| reader.model(&blob)) {
        Ok(_) => Ok(reader.externals),
        Err(ReadFault::Malformed(_)) => Ok(Vec::new()),
        Err(stop) => Err(stop),
    }
}

/// Gives each file of weights among the members of a folder or an archive the tensors that the models there say
/// it holds.
pub fn describe_weights(members: &mut ContentFields) -> ReadResult<()> {
    let mut tensors_by_file: BTreeMap<String, Vec<ExternalTensor>> = BTreeMap::new();
    for (name, node) in members.iter().filter(|(name, _)| name.ends_with(".onnx")) {
        let ContentNode::File(model) = node else { continue };
        let folder = match name.rfind('/') {
            Some(slash) => &name[..=slash],
            None => "",
        };
        for tensor in external_tensors(&model.source)? {
            let file = format!("{folder}{}", tensor.file.trim_start_matches("./"));
            tensors_by_file.entry(file).or_default().push(tensor);
        }
    }
    for (file, tensors) in tensors_by_file {
        if let Some(ContentNode::File(member)) = members.get_mut(&file) {
            member.tensors = tensors_in(&member.source, tensors)?;
        }
    }
    Ok(())
}

/// Returns the tensors in a file of weights. Returns `None` unless they, with padding between them, are all of the
/// file: any other bytes would go unseen.
fn tensors_in(source: &LazyBlob, externals: Vec<ExternalTensor>) -> ReadResult<Option<ContentFields>> {
    let blob = source.open()?;
    // A model may have a file for each tensor, and those are too many to keep open.
    let storage = if externals.len() == 1 { source.clone() } else { LazyBlob::Slice(blob.clone()) };
    let mut tensors = ContentFields::new();
    let mut ranges = Vec::new();
    for external in externals {
        let Ok(tensor) = external.view(storage.clone()) else { return Ok(None) };
        if let Some(end) = tensor.end_bytes() {
            ranges.push(external.offset..end);
        }
        document::insert(&mut tensors, external.name, tensor.into());
    }
    if !has_only_padding_outside(&blob, ranges)? {
        return Ok(None);
    }
    Ok(Some(tensors))
}

fn has_only_padding_outside(blob: &Blob, mut ranges: Vec<Range<u64>>) -> ReadResult<bool> {
    // An empty range at the end makes a gap of what follows the last tensor.
    ranges.push(blob.len()..blob.len());
    ranges.sort_unstable_by_key(|range| range.start);
    let mut reached = 0;
    for range in ranges {
        let gap = blob.slice(reached, range.start.saturating_sub(reached))?;
        if gap.len() > LONGEST_PADDING_BYTES || gap.head(gap.len())?.iter().any(|&byte| byte != 0) {
            return Ok(false);
        }
        reached = reached.max(range.end);
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a file is all explained by a tensor of two bytes at offset 1.
    fn is_described(bytes: &[u8]) -> bool {
        let tensor = ExternalTensor {
            name: "w".to_owned(),
            file: "w.bin".to_owned(),
            offset: 1,
            element_type: ElementType::named("u8").unwrap(),
            shape: vec![2],
        };
        tensors_in(&LazyBlob::Slice(Blob::of(bytes)), vec![tensor]).unwrap().is_some()
    }

    #[test]
    fn a_file_is_read_as_tensors_only_if_all_the_rest_is_zeros() {
        assert!(is_described(&[0, 7, 8, 0]));
        assert!(!is_described(&[1, 7, 8, 0]));
        assert!(!is_described(&[0, 7, 8, 1]));
        assert!(!is_described(&[0, 7]));
    }
}
