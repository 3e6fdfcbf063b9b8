//! Writes a small export, alters it, and checks that its audits notice.

use std::{fs, os::unix::fs::MetadataExt as _, path::PathBuf};

use ledger_schema::{Draft, PrivateKey, body::Role, merkle::TreeHead};

use super::{tiles::Tiles, *};
use crate::{
    audit::{verify::Checks, witness::Cosigned},
    store::{
        keys,
        ledger::{Ledger, Writer},
    },
};

/// An export of 300 events, which fill one bundle and start a second.
struct SampleExport {
    folder: TempDir,
    /// The checkpoint after 200 events, in the middle of a chain.
    earlier: SignedCheckpoint,
}

impl SampleExport {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let key = folder.path().join("key");
        Ledger::create(&folder.path().join("ledger"), &key, None).unwrap();
        let ledger = Ledger::open(&folder.path().join("ledger")).unwrap();
        let writer = Writer::new(&ledger, keys::require(&key).unwrap(), Vec::new(), Role::ALL).unwrap();
        let draft = |number: u32| Draft::asserted("x.counted", &number.to_string()).unwrap();

        writer.append((1..200).map(draft).collect()).unwrap();
        let earlier = ledger.locked(|locked| locked.checkpoint()).unwrap();
        writer.append((200..300).map(draft).collect()).unwrap();
        let no_witnesses = |checkpoint| Ok(Cosigned { checkpoint, witnesses: Vec::new() });
        write(&ledger, &folder.path().join("export"), ExportedObjects::Replay, no_witnesses).unwrap();
        Self { folder, earlier }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join("export").join(name)
    }

    fn open(&self) -> Export {
        Export::open(self.file("").to_str().unwrap()).unwrap()
    }

    /// Returns the indices of the problems that the audit since the earlier checkpoint finds.
    fn problems_since(&self) -> Vec<Option<u64>> {
        let checks = Checks { since: Some(self.earlier.clone()), ..Checks::default() };
        let audit = self.open().verify_since(&self.earlier, &checks).unwrap();
        audit.problems.iter().map(|problem| problem.index).collect()
    }
}

#[test]
fn a_sound_export_passes_unless_another_founder_is_trusted() {
    let sample = SampleExport::new();
    let checks = Checks { second_copy: true, objects: true, ..Checks::default() };
    assert!(sample.open().verify(&checks, |_| Ok(())).unwrap().passed().is_ok());
    assert_eq!(sample.problems_since(), []);

    let checks = Checks { trust: Some(PrivateKey::from_seed([1; 32]).public()), ..checks };
    let audit = sample.open().verify(&checks, |_| panic!("a stranger's events must not be read"));
    assert!(audit.unwrap().passed().is_err());
}

#[test]
fn an_update_puts_back_the_tiles_that_are_gone_and_leaves_the_others() {
    let sample = SampleExport::new();
    for lost in ["tile/entries/000", "tile/0/001.p/44"] {
        fs::remove_file(sample.file(lost)).unwrap();
    }
    let inode_of_kept = || sample.file("tile/0/000").metadata().unwrap().ino();
    let before = inode_of_kept();

    let ledger = Ledger::open(&sample.folder.path().join("ledger")).unwrap();
    let no_witnesses = |checkpoint| Ok(Cosigned { checkpoint, witnesses: Vec::new() });
    write(&ledger, &sample.file(""), ExportedObjects::Replay, no_witnesses).unwrap();
    let checks = Checks { second_copy: true, ..Checks::default() };
    assert!(sample.open().verify(&checks, |_| Ok(())).unwrap().passed().is_ok());
    assert_eq!(inode_of_kept(), before);
}

#[test]
fn an_altered_last_event_fails_both_audits() {
    let sample = SampleExport::new();
    let bundle = sample.file("tile/entries/001.p/44");
    let mut bytes = fs::read(&bundle).unwrap();
    let body = memchr::memmem::find(&bytes, br#""body":299"#).unwrap();
    bytes[body + 9] = b'8';
    fs::write(&bundle, bytes).unwrap();

    assert!(sample.open().verify(&Checks::default(), |_| Ok(())).unwrap().passed().is_err());
    assert_eq!(sample.problems_since(), [Some(299)]);
}

#[test]
fn lines_start_at_any_index_and_a_missing_bundle_is_never_skipped() {
    let sample = SampleExport::new();
    let export = sample.open();
    let tiles = Tiles::of(&export.site, export.checkpoint().unwrap().head);
    for first in [0, 1, 255, 256, 299, 300] {
        assert_eq!(tiles.lines(first).flatten().count() as u64, 300 - first);
    }
    fs::remove_file(sample.file("tile/entries/000")).unwrap();
    let error = tiles.lines(255).next().unwrap().err().unwrap();
    assert!(matches!(error.fact(), Some(ExportReadError::MissingTile { .. })));
}

#[test]
fn altered_tiles_are_damage_and_no_evidence_of_a_fork() {
    let sample = SampleExport::new();
    let export = sample.open();
    let head = export.checkpoint().unwrap().head;
    let extends = |old: &TreeHead| Tiles::of(&export.site, head).extends(old);
    assert!(extends(&sample.earlier.head).unwrap());
    assert!(!extends(&TreeHead { size: 199, ..sample.earlier.head }).unwrap());
    assert!(!extends(&TreeHead { size: 301, ..head }).unwrap());

    let tile = sample.file("tile/0/000");
    let mut bytes = fs::read(&tile).unwrap();
    bytes[0] ^= 1;
    fs::write(&tile, bytes).unwrap();
    let error = extends(&sample.earlier.head).unwrap_err();
    assert!(matches!(error.fact(), Some(ExportReadError::TilesContradictCheckpoint)));
}
