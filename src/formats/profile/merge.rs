//! Makes one file of a job's many.
//!
//! Invariant: a node's file is removed only after the merge is on disk, and has been read back from there and
//! found to hold all of it.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, ObjectRef, ObjectType, body::ProfileMerged};
use rayon::prelude::*;

use super::{Profile, hdf5, nodes::NodeFile};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        hashing, notice,
        os::files,
    },
    formats::loaded_file::LoadedFile,
};

pub struct Merge {
    pub profile: Profile,
    pub bytes: Vec<u8>,
    pub job: u64,
    inputs: Vec<(PathBuf, Digest)>,
    /// An earlier merge of the job, which this one adds to.
    earlier: Option<(PathBuf, Digest)>,
}

impl Merge {
    /// There must be a file. `name` says how messages name each.
    pub fn of(files: &[NodeFile], name: impl Fn(&Path) -> String + Sync) -> Result<Self> {
        let read = |file: &NodeFile| {
            let exhibit = LoadedFile::read(&file.place, name(&file.place))?;
            Ok((hdf5::read_node(&exhibit, &file.node)?, Digest::of(&exhibit.bytes)))
        };
        let (mut profile, mut inputs) = (Profile::default(), Vec::new());
        // All are read before any is judged, so that the error does not depend on the threads.
        for (file, result) in files.iter().zip(files.par_iter().map(read).collect::<Vec<Result<_>>>()) {
            let (node, digest) = result?;
            profile.0.entry(file.step.clone()).or_default().insert(file.node.clone(), node);
            inputs.push((file.place.clone(), digest));
        }
        Ok(Self { bytes: hdf5::write(&profile)?, profile, job: files[0].job, inputs, earlier: None })
    }

    pub fn event(&self) -> ProfileMerged {
        let name = |place: &Path| place.file_name().unwrap_or_default().to_string_lossy().into_owned();
        ProfileMerged::builder()
            .job(self.job)
            .files(
                self.inputs
                    .iter()
                    .chain(&self.earlier)
                    .map(|(place, digest)| (name(place), *digest))
                    .collect(),
            )
            .steps(self.profile.0.len() as u64)
            .nodes(BTreeSet::from_iter(self.profile.0.values().flat_map(|nodes| nodes.keys())).len() as u64)
            .merged(ObjectRef::of(ObjectType::File, &self.bytes))
            .build()
    }

    /// An earlier file there may be all that is left of its steps. It is added to if its name shows that it is of
    /// this job, and otherwise kept beside the new one.
    pub fn save(&mut self, output: &Path) -> Result<()> {
        if self.inputs.iter().any(|(place, _)| files::is_same(place, output)) {
            return Err(Error::bad_input(format!("{} is one of the files to merge", output.display()))
                .old_hint("choose another output"));
        }
        let earlier = files::is_replaceable(output).then(|| LoadedFile::at(output)).transpose()?;
        if let Some(earlier) = earlier.filter(|file| !file.bytes.is_empty())
            && !self.absorb(&earlier, output)?
        {
            let place = output.canonicalize().doing("find", output)?;
            files::shelve(&place, files::parent(&place))?;
        }
        files::save(output, &self.bytes)
    }

    /// Says whether this merge now holds all that the earlier file does.
    fn absorb(&mut self, earlier: &LoadedFile, place: &Path) -> Result<bool> {
        let Ok(Profile(steps)) = hdf5::read_merged(earlier) else { return Ok(false) };
        let mut nodes: Vec<_> = steps
            .into_iter()
            .flat_map(|(step, nodes)| nodes.into_iter().map(move |node| (step.clone(), node)))
            .collect();
        let own = |step: &String, name: &String| self.profile.0.get(step).and_then(|nodes| nodes.get(name));
        nodes.retain(|(step, (name, node))| own(step, name) != Some(node));
        let adds = place.ends_with(format!("job_{}.h5", self.job))
            && nodes.iter().all(|(step, (name, _))| own(step, name).is_none());
        if nodes.is_empty() || !adds {
            return Ok(nodes.is_empty());
        }
        for (step, (name, node)) in nodes {
            self.profile.0.entry(step).or_default().insert(name, node);
        }
        (self.bytes, self.earlier) =
            (hdf5::write(&self.profile)?, Some((place.to_owned(), Digest::of(&earlier.bytes))));
        Ok(true)
    }

    pub fn remove_inputs(&self, output: &Path) -> Result<()> {
        if !files::is_replaceable(output) || hdf5::read_merged(&LoadedFile::at(output)?)? != self.profile {
            return Err(Error::failed(format!(
                "{} does not read back as the merge, so the nodes' files stay",
                output.display()
            )));
        }
        // The folders above it may be new, and those that we made we may write in.
        let real = output.canonicalize().doing("find", output)?;
        let access = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
        real.ancestors()
            .skip(1)
            .take_while(|folder| rustix::fs::access(*folder, access).is_ok())
            .try_for_each(files::sync)?;
        for (place, digest) in &self.inputs {
            if hashing::hash_file(place)?.digest == *digest {
                fs::remove_file(place).doing("remove", place)?;
            } else {
                notice::warn(format_args!("{} has changed since it was merged, and stays", place.display()));
            }
        }
        Ok(())
    }
}
