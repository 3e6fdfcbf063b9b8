//! Merges the many files of a job, one for each step and node, into one.
//!
//! Invariant: a node's file is removed only after the merge is on disk, and has been read back from there and
//! found to hold all of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, ObjectRef, ObjectType, body::ProfileMerged};
use rayon::prelude::*;
use rustix::fs::Access;

use super::{JobProfile, NodeProfile, ProfileError, hdf5, nodes::NodeFile};
use crate::{
    base::{
        error::{Doing as _, Result},
        hashing, notice,
        os::files,
    },
    formats::loaded_file::LoadedFile,
};

/// The merged profile of a job, and the files that it was made from.
pub struct Merge {
    pub profile: JobProfile,
    /// The profile, as an HDF5 file.
    pub bytes: Vec<u8>,
    pub job: u64,
    /// The nodes' files.
    inputs: Vec<MergedFile>,
    /// An earlier merge of the job, which this one adds to.
    earlier: Option<MergedFile>,
}

/// A file that went into a merge, and its digest when it was read.
struct MergedFile {
    place: PathBuf,
    digest: Digest,
}

/// Returns the name that sh5util gives to the merged file of a job.
pub fn merged_file_name(job: u64) -> PathBuf {
    PathBuf::from(format!("job_{job}.h5"))
}

impl Merge {
    /// Merges one or more files of one job, in memory. `name` says how messages name each.
    pub fn of(files: &[NodeFile], name: impl Fn(&Path) -> String + Sync) -> Result<Self> {
        // All are read before any is judged, so that the error does not depend on the threads.
        let results: Vec<Result<_>> =
            files.par_iter().map(|file| read_input(file, name(&file.place))).collect();
        let mut profile = JobProfile::default();
        let mut inputs = Vec::new();
        for (file, result) in files.iter().zip(results) {
            let (node, input) = result?;
            profile.insert(file.step.clone(), file.node.clone(), node);
            inputs.push(input);
        }
        let bytes = hdf5::write_merged(&profile)?;
        Ok(Self { profile, bytes, job: files[0].job, inputs, earlier: None })
    }

    pub fn event(&self) -> ProfileMerged {
        let mut digests = BTreeMap::new();
        for file in self.inputs.iter().chain(&self.earlier) {
            let name = file.place.file_name().unwrap_or_default();
            digests.insert(name.to_string_lossy().into_owned(), file.digest);
        }
        let nodes: BTreeSet<&String> = self.profile.steps.values().flat_map(|nodes| nodes.keys()).collect();
        ProfileMerged::builder()
            .job(self.job)
            .files(digests)
            .steps(self.profile.steps.len() as u64)
            .nodes(nodes.len() as u64)
            .merged(ObjectRef::of(ObjectType::File, &self.bytes))
            .build()
    }

    /// Writes the merge to `output`. An earlier file there may be all that is left of its steps, so it is never
    /// lost: this merge either takes in its nodes, or moves it aside.
    pub fn save(&mut self, output: &Path) -> Result<()> {
        if self.inputs.iter().any(|input| files::is_same(&input.place, output)) {
            return Err(ProfileError::OutputIsInput { path: output.to_owned() }.into());
        }
        if files::is_replaceable(output) {
            let earlier = LoadedFile::at(output)?;
            let may_replace = earlier.bytes.is_empty() || self.absorb(&earlier, output)?;
            if !may_replace {
                let real = output.canonicalize().doing("find", output)?;
                files::shelve(&real, files::parent(&real))?;
            }
        }
        files::save(output, &self.bytes)
    }

    /// Adds the nodes of the earlier file at `place` that this merge lacks, if that is safe. Says whether this
    /// merge then holds all that the earlier file does.
    fn absorb(&mut self, earlier: &LoadedFile, place: &Path) -> Result<bool> {
        let Ok(earlier_profile) = hdf5::read_merged(earlier) else { return Ok(false) };
        let mut lacking = Vec::new();
        for (step, nodes) in earlier_profile.steps {
            for (name, node) in nodes {
                match self.profile.node(&step, &name) {
                    Some(own) if *own == node => {}
                    // The two files disagree about this node, so neither can stand for the other.
                    Some(_) => return Ok(false),
                    None => lacking.push((step.clone(), name, node)),
                }
            }
        }
        if lacking.is_empty() {
            return Ok(true);
        }
        // A merged file does not say which job it is of. Only its name can show that it is of this one.
        if !place.ends_with(merged_file_name(self.job)) {
            return Ok(false);
        }

        for (step, name, node) in lacking {
            self.profile.insert(step, name, node);
        }
        self.bytes = hdf5::write_merged(&self.profile)?;
        self.earlier = Some(MergedFile { place: place.to_owned(), digest: Digest::of(&earlier.bytes) });
        Ok(true)
    }

    /// Removes the nodes' files, once the merge that [`Self::save`] wrote to `output` is known to be safe there.
    /// Returns how many of them stay, because they have changed.
    pub fn remove_inputs(&self, output: &Path) -> Result<usize> {
        if !self.reads_back_from(output)? {
            return Err(ProfileError::DoesNotReadBack { path: output.to_owned() }.into());
        }
        sync_folders_above(output)?;
        let mut staying = 0;
        for MergedFile { place, digest } in &self.inputs {
            if hashing::hash_file(place)?.digest == *digest {
                fs::remove_file(place).doing("remove", place)?;
            } else {
                notice::warn(format_args!("{} has changed since it was merged, and stays", place.display()));
                staying += 1;
            }
        }
        Ok(staying)
    }

    fn reads_back_from(&self, output: &Path) -> Result<bool> {
        // What went into a pipe or a device cannot be read again.
        if !files::is_replaceable(output) {
            return Ok(false);
        }
        let saved = hdf5::read_merged(&LoadedFile::at(output)?)?;
        Ok(saved == self.profile)
    }
}

fn read_input(file: &NodeFile, name: String) -> Result<(NodeProfile, MergedFile)> {
    let loaded = LoadedFile::read(&file.place, name)?;
    let node = hdf5::read_node(&loaded, &file.node)?;
    Ok((node, MergedFile { place: file.place.clone(), digest: Digest::of(&loaded.bytes) }))
}

/// Makes the way to a saved file durable. The folders above it may be new, and a power cut could lose them.
fn sync_folders_above(file: &Path) -> Result<()> {
    let real = file.canonicalize().doing("find", file)?;
    for folder in real.ancestors().skip(1) {
        // We may write in each folder that we made, so the first that is closed to us was there before.
        if rustix::fs::access(folder, Access::READ_OK | Access::WRITE_OK).is_err() {
            break;
        }
        files::sync(folder)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::profile::testing::node;

    /// Makes a merge of job 42 that has one step on the node `a`.
    fn merge_of(step: &str, rss: u64) -> Merge {
        let mut profile = JobProfile::default();
        profile.insert(step.into(), "a".into(), node(&[rss]));
        let bytes = hdf5::write_merged(&profile).unwrap();
        Merge { profile, bytes, job: 42, inputs: Vec::new(), earlier: None }
    }

    /// Saves a merge of the step 0 as `name`, and then `later` over it. Returns how many files there are then.
    fn files_after_saving(later: &mut Merge, name: &str) -> usize {
        let folder = tempfile::tempdir().unwrap();
        merge_of("0", 1).save(&folder.path().join(name)).unwrap();
        later.save(&folder.path().join(name)).unwrap();
        fs::read_dir(folder.path()).unwrap().count()
    }

    #[test]
    fn an_earlier_merge_of_the_job_is_added_to() {
        let mut later = merge_of("1", 1);
        assert_eq!(files_after_saving(&mut later, "job_42.h5"), 1);
        assert_eq!(later.event().steps, 2);
    }

    #[test]
    fn an_earlier_file_is_kept_if_it_disagrees_or_may_be_of_another_job() {
        assert_eq!(files_after_saving(&mut merge_of("0", 2), "job_42.h5"), 2);
        assert_eq!(files_after_saving(&mut merge_of("1", 1), "other.h5"), 2);
        assert_eq!(files_after_saving(&mut merge_of("0", 1), "other.h5"), 1);
    }

    #[test]
    fn an_input_is_removed_only_if_it_is_unchanged_and_the_merge_reads_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let mut merge = merge_of("0", 1);
        for name in ["unchanged", "changed"] {
            fs::write(path(name), name).unwrap();
            merge.inputs.push(MergedFile { place: path(name), digest: Digest::of("unchanged") });
        }

        merge_of("0", 2).save(&path("other.h5")).unwrap();
        assert!(merge.remove_inputs(&path("other.h5")).is_err());
        assert!(path("unchanged").exists());

        merge.save(&path("job.h5")).unwrap();
        assert_eq!(merge.remove_inputs(&path("job.h5")).unwrap(), 1);
        assert!(!path("unchanged").exists());
        assert!(path("changed").exists());
    }
}
