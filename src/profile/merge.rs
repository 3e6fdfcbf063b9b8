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
    data::evidence::Exhibit,
    error::{Doing as _, Error, Result},
    objects,
    os::files,
    terminal,
};

pub struct Merge {
    pub profile: Profile,
    pub bytes: Vec<u8>,
    pub job: u64,
    inputs: Vec<(PathBuf, Digest)>,
}

impl Merge {
    /// There must be a file. `name` says how messages name each.
    pub fn of(files: &[NodeFile], name: impl Fn(&Path) -> String + Sync) -> Result<Self> {
        let read = |file: &NodeFile| {
            let exhibit = Exhibit::read(&file.place, name(&file.place))?;
            Ok((hdf5::read_node(&exhibit, &file.node)?, Digest::of(&exhibit.bytes)))
        };
        let (mut profile, mut inputs) = (Profile::default(), Vec::new());
        // All are read before any is judged, so that the error does not depend on the threads.
        for (file, result) in files.iter().zip(files.par_iter().map(read).collect::<Vec<Result<_>>>()) {
            let (node, digest) = result?;
            profile.0.entry(file.step.clone()).or_default().insert(file.node.clone(), node);
            inputs.push((file.place.clone(), digest));
        }
        Ok(Self { bytes: hdf5::write(&profile)?, profile, job: files[0].job, inputs })
    }

    pub fn event(&self) -> ProfileMerged {
        let name = |place: &Path| place.file_name().unwrap_or_default().to_string_lossy().into_owned();
        ProfileMerged::builder()
            .job(self.job)
            .files(self.inputs.iter().map(|(place, digest)| (name(place), *digest)).collect())
            .steps(self.profile.0.len() as u64)
            .nodes(BTreeSet::from_iter(self.profile.0.values().flat_map(|nodes| nodes.keys())).len() as u64)
            .merged(ObjectRef::of(ObjectType::File, &self.bytes))
            .build()
    }

    /// An earlier file there may be all that is left of its steps, so it is kept unless this one holds it too.
    pub fn save(&self, output: &Path) -> Result<()> {
        let real = output.canonicalize().ok();
        if self.inputs.iter().any(|(place, _)| place.canonicalize().ok() == real && real.is_some()) {
            return Err(Error::bad_input(format!("{} is one of the files to merge", output.display()))
                .hint("choose another output"));
        }
        if let Some(old) = real.filter(|_| files::is_replaceable(output) && !self.holds(output)) {
            let kept = files::set_aside(&old, files::parent(&old))?;
            terminal::warn(format_args!(
                "{} held what this merge does not, and is now {}",
                output.display(),
                kept.display()
            ));
        }
        files::save(output, &self.bytes)
    }

    fn holds(&self, earlier: &Path) -> bool {
        let Ok(earlier) = Exhibit::at(earlier) else { return false };
        earlier.bytes.is_empty()
            || hdf5::read_merged(&earlier).is_ok_and(|earlier| {
                let mut nodes =
                    earlier.0.iter().flat_map(|(step, nodes)| nodes.iter().map(move |node| (step, node)));
                nodes.all(|(step, (name, node))| {
                    self.profile.0.get(step).and_then(|nodes| nodes.get(name)) == Some(node)
                })
            })
    }

    pub fn remove_inputs(&self, output: &Path) -> Result<()> {
        if !files::is_replaceable(output) || hdf5::read_merged(&Exhibit::at(output)?)? != self.profile {
            return Err(Error::failed(format!(
                "{} does not read back as the merge, so the nodes' files stay",
                output.display()
            )));
        }
        // The folders above it may be new.
        output.canonicalize().doing("find", output)?.ancestors().for_each(|place| drop(files::sync(place)));
        for (place, digest) in &self.inputs {
            if objects::hash_file(place)?.digest == *digest {
                fs::remove_file(place).doing("remove", place)?;
            } else {
                terminal::warn(format_args!(
                    "{} has changed since it was merged, and stays",
                    place.display()
                ));
            }
        }
        Ok(())
    }
}
