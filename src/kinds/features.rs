//! What the stages that compute features have in common.

use ledger_schema::body::{ExcludedEpisode, FeaturesComputed};

use crate::{base::error::Result, formats::tensors::TensorFile, stage::Context};

/// Writes `file` as the stage's output, and reports it. `names` are the names of the columns of its tensor `x`.
pub fn finish(
    context: &mut Context<'_>,
    mut file: TensorFile,
    names: Vec<String>,
    excluded: Vec<ExcludedEpisode>,
) -> Result<()> {
    let (path, place) = context.output()?;
    file.describe("features", &names);
    file.write(&place)?;
    let computed = FeaturesComputed::builder()
        .path(path.as_str())
        .records(file.get("x")?.shape()[0] as u64)
        .features(names)
        .tensors(file.digests())
        .excluded(excluded);
    context.emit(computed.build());
    Ok(())
}
