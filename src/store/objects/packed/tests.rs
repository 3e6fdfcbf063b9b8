use std::{fs, io::Read as _};

use ledger_schema::ObjectType;
use tempfile::TempDir;

use super::{piece::MOST_BASES, *};

const NUMBERS: usize = 70_001;

struct TestStore {
    objects: Objects,
    folder: TempDir,
}

impl TestStore {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { objects: Objects::of(folder.path()), folder }
    }

    /// Stores and packs the files, each against the one before.
    fn pack(&self, contents: &[Vec<u8>]) -> Vec<ObjectRef> {
        let mut packed: Vec<ObjectRef> = Vec::new();
        for bytes in contents {
            let object = ObjectRef::of(ObjectType::File, bytes);
            let batch = self.objects.mending_batch();
            batch.put_bytes(ObjectType::File, bytes).unwrap();
            batch.commit().unwrap();
            self.objects.pack(&object, packed.last().map(|earlier| &earlier.digest)).unwrap();
            assert!(self.objects.is_packed(&object));
            packed.push(object);
        }
        packed
    }

    fn pieces_of(&self, object: &ObjectRef) -> Vec<Digest> {
        self.objects
            .recipe(&object.digest)
            .unwrap()
            .unwrap()
            .pieces
            .iter()
            .map(|piece| piece.sha256)
            .collect()
    }
}

fn noise(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Returns a safetensors file with a frozen tensor, and one whose low bytes change at each step.
fn checkpoint(step: u8) -> Vec<u8> {
    let length = 4 * NUMBERS;
    let header = serde_json::json!({
        "__metadata__": { "note": "x".repeat(step.into()) },
        "frozen": { "dtype": "F32", "shape": [NUMBERS], "data_offsets": [0, length] },
        "trained": { "dtype": "F32", "shape": [NUMBERS], "data_offsets": [length, 2 * length] },
    })
    .to_string();
    let mut trained = noise(length, 2);
    for (low_byte, new) in trained.iter_mut().step_by(4).zip(noise(NUMBERS, 100 + u64::from(step))) {
        *low_byte = new;
    }
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &noise(length, 1), &trained].concat()
}

#[test]
fn checkpoints_share_frozen_tensors_and_keep_short_chains_of_differences() {
    let store = TestStore::new();
    let contents: Vec<_> = (0..10).map(checkpoint).collect();
    let packed = store.pack(&contents);
    for (object, bytes) in packed.iter().zip(&contents) {
        assert!(store.objects.read(object).unwrap() == *bytes);
    }
    let chain = |object| store.objects.pieces().bases_of(&store.pieces_of(object)[2]).unwrap().len();
    assert_eq!(packed.iter().map(chain).collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5, 6, MOST_BASES, 0, 1]);
    // The frozen tensor is there once, the trained one twice, and a quarter of that eight times.
    let tensors = store.objects.packed_bytes().unwrap() as f64 / (4 * NUMBERS) as f64;
    assert!((4.9..5.2).contains(&tensors), "{tensors}");
}

#[test]
fn every_way_of_reading_gives_a_packed_object() {
    let store = TestStore::new();
    let bytes = checkpoint(0);
    let object = store.pack(std::slice::from_ref(&bytes))[0];
    let objects = &store.objects;

    assert!(objects.has(&object) && objects.has_sound_copy(&object) && objects.is_present(&object).unwrap());
    assert!(!objects.has(&ObjectRef { size: object.size + 1, ..object }));
    assert!(objects.list().unwrap().iter().map(Result::unwrap).eq([(object.digest, object.size)]));
    assert_eq!(objects.length(&object.digest).unwrap(), Some(object.size));
    let prefix = crate::store::objects::DigestPrefix::parse(&format!("{:.8}", object.digest)).unwrap();
    assert_eq!(objects.by_prefix(&prefix).unwrap(), object);

    let mut opened = Vec::new();
    objects.open(&object).unwrap().read_to_end(&mut opened).unwrap();
    let copy = store.folder.path().join("copy");
    objects.copy_out(&object, &copy).unwrap();
    let cache = Objects::of(&store.folder.path().join("cache")).on_top_of(objects.clone());
    let by_path = fs::read(objects.checked_file(&object).unwrap()).unwrap();
    assert!(
        [opened, fs::read(copy).unwrap(), by_path, cache.read(&object).unwrap()]
            .iter()
            .all(|read| *read == bytes)
    );

    objects.store_all([bytes.as_slice()]).unwrap();
    assert!(objects.is_packed(&object));
}

#[test]
fn bytes_that_are_put_before_or_after_a_large_file_cost_a_piece_each() {
    let store = TestStore::new();
    let first = noise(6 << 20, 3);
    let packed = store.pack(&[first.clone(), [b"..", first.as_slice(), b".."].concat()]);
    let old_pieces = store.pieces_of(&packed[0]);
    let new_pieces = store.pieces_of(&packed[1]).into_iter().filter(|piece| !old_pieces.contains(piece));
    assert!(old_pieces.len() > 5 && new_pieces.count() == 2);
    assert!(store.objects.read(&packed[0]).unwrap() == first);
}

#[test]
fn the_last_of_a_chain_outlives_the_others_in_no_more_room_than_its_own() {
    let store = TestStore::new();
    let packed = store.pack(&(0..5).map(checkpoint).collect::<Vec<_>>());
    store.objects.remove(&[0, 1, 3].map(|step| packed[step].digest)).unwrap();
    store.objects.check(&packed[2]).unwrap();

    store.objects.remove(&[packed[2].digest]).unwrap();
    store.objects.check(&packed[4]).unwrap();
    assert!(store.objects.packed_bytes().unwrap() < packed[4].size + 1000);
    assert!(matches!(store.objects.check(&packed[3]).unwrap_err().fact(), Some(ObjectError::Missing { .. })));
}

#[test]
fn a_damaged_piece_is_never_read_as_the_object_and_packing_it_again_mends_its_chain() {
    let store = TestStore::new();
    let contents = [checkpoint(0), checkpoint(1)];
    let packed = store.pack(&contents);
    let base = store.objects.pieces().path(&store.pieces_of(&packed[0])[2]);
    let sound = fs::read(&base).unwrap();
    let copy = store.folder.path().join("copy");

    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    let its_own_base = [&[4, 1], &store.pieces_of(&packed[0])[2].as_bytes()[..], &sound[2..]].concat();
    for damaged in [flipped, its_own_base, sound[..100].to_vec(), Vec::new()] {
        fs::write(&base, damaged).unwrap();
        for error in [store.objects.audit(&packed[1]), store.objects.copy_out(&packed[1], &copy)] {
            assert!(matches!(error.unwrap_err().fact(), Some(ObjectError::Damaged { .. })));
        }
        assert!(!copy.exists() && !store.objects.has_sound_copy(&packed[1]));
    }
    store.pack(&contents[..1]);
    store.objects.check(&packed[1]).unwrap();
}

#[test]
fn a_damaged_plain_file_is_not_packed_and_stays() {
    let store = TestStore::new();
    let object = ObjectRef::of(ObjectType::File, &checkpoint(0));
    let path = store.objects.path(&object.digest);
    fs::create_dir_all(files::parent(&path)).unwrap();
    fs::write(&path, noise(object.size as usize, 4)).unwrap();
    assert!(store.objects.pack(&object, None).is_err());
    assert!(path.exists() && store.objects.list_packed().unwrap().is_empty());
}

#[test]
fn the_pieces_of_a_lost_recipe_stay_and_an_object_with_a_lost_piece_is_stored_again() {
    let store = TestStore::new();
    let bytes = checkpoint(0);
    let object = store.pack(std::slice::from_ref(&bytes))[0];
    let recipe = store.objects.recipe_path(&object.digest);
    let backup = store.folder.path().join("backup");
    fs::rename(&recipe, &backup).unwrap();
    store.objects.remove(&[]).unwrap();
    fs::rename(&backup, &recipe).unwrap();
    store.objects.check(&object).unwrap();

    fs::remove_file(store.objects.pieces().path(&store.pieces_of(&object)[1])).unwrap();
    store.objects.store_all([bytes.as_slice()]).unwrap();
    store.objects.check(&object).unwrap();
}

#[test]
fn a_plain_file_stays_for_as_long_as_a_reader_has_its_path() {
    let store = TestStore::new();
    let content = vec![7; SHORTEST_PACKED_BYTES as usize];
    let object = ObjectRef::of(ObjectType::File, &content);
    store.objects.store_all([&content[..]]).unwrap();
    let reader = Objects::of(store.folder.path());
    let path = reader.checked_file(&object).unwrap();

    std::thread::scope(|scope| {
        let packing = scope.spawn(|| store.objects.pack(&object, None));
        // The recipe is the last thing that is written before the removal.
        while !store.objects.recipe_path(&object.digest).exists() && !packing.is_finished() {
            std::thread::yield_now();
        }
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert!(fs::read(&path).unwrap() == content && !packing.is_finished());
        drop(reader);
        packing.join().unwrap().unwrap();
    });
    assert!(store.objects.is_packed(&object));
}
