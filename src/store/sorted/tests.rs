use super::*;

fn pairs(map: &SortedMap, prefix: &[u8], from: &[u8]) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut pairs = Vec::new();
    map.walk(prefix, from, |key, value| {
        pairs.push((key.to_vec(), value));
        true
    })?;
    Ok(pairs)
}

fn saved_map(folder: &Path, keys: u32) -> SortedMap {
    let mut map = SortedMap::empty(folder);
    for key in 0..keys {
        map.write(key.to_be_bytes().into(), Some(vec![key as u8; if key % 50 == 0 { 2000 } else { 40 }]));
    }
    map.commit();
    map.save(&keys, Durability::Cached).unwrap();
    map
}

#[test]
fn it_answers_as_a_map_in_memory_does() {
    let folder = tempfile::tempdir().unwrap();
    let mut map = SortedMap::empty(folder.path());
    let mut model = BTreeMap::new();
    let mut committed = model.clone();
    let mut random = fastrand::Rng::with_seed(1);
    let mut most_files = 0;
    let mut most_branches = 0;
    for step in 0..8000_u32 {
        // Long keys make deep trees of few records.
        let number = random.u16(..1500);
        let key = [&number.to_be_bytes()[..], &vec![0; usize::from(number % 3) * 300]].concat();
        match random.u32(..1000) {
            0..600 => {
                let value = step.to_be_bytes().repeat([0, 1, 400][random.usize(..3)]);
                map.write(key.clone(), Some(value.clone()));
                model.insert(key, value);
            }
            600..750 => {
                map.write(key.clone(), None);
                model.remove(&key);
            }
            750..950 => assert_eq!(map.value(&key).unwrap(), model.get(&key).cloned(), "step {step}"),
            950..965 => {
                let mut expected = Vec::from_iter(model.clone().split_off(&key));
                expected.retain(|(other, _)| other[0] == key[0]);
                assert!(pairs(&map, &key[..1], &key[1..]).unwrap() == expected, "step {step}");
            }
            965..970 => {
                map.rewind();
                model.clone_from(&committed);
            }
            choice => {
                map.commit();
                committed.clone_from(&model);
                if choice >= 990 {
                    map.save(&step, Durability::Cached).unwrap();
                    let header: u32;
                    (map, header) = SortedMap::open(folder.path()).unwrap();
                    assert_eq!(header, step);
                    assert_eq!(files::entries_of(folder.path()).len(), map.files.len() + 1);
                } else if choice >= 980 {
                    map.spill().unwrap();
                }
            }
        }
        most_files = most_files.max(map.files.len());
        most_branches = map.files.iter().map(|file| file.root.branches).fold(most_branches, usize::max);
    }
    assert!(pairs(&map, &[], &[]).unwrap() == Vec::from_iter(model));
    assert!(
        (3..10).contains(&most_files) && most_branches >= 2,
        "{most_files} files, {most_branches} branches"
    );
}

#[test]
fn a_flipped_bit_gives_an_error_and_never_another_answer() {
    let folder = tempfile::tempdir().unwrap();
    let path = saved_map(folder.path(), 300).files[0].path.clone();
    let sound = fs::read(&path).unwrap();
    for at in (0..sound.len()).step_by(97) {
        let mut bytes = sound.clone();
        bytes[at] ^= 1 << (at % 8);
        fs::write(&path, bytes).unwrap();
        let (map, _) = SortedMap::open::<u32>(folder.path()).unwrap();
        assert!(pairs(&map, &[], &[]).is_err() && map.failure().is_some(), "byte {at}");
    }
    fs::write(&path, vec![0; sound.len()]).unwrap();
    assert!(SortedMap::open::<u32>(folder.path()).unwrap().0.value(&[0]).is_err());
}

#[test]
fn a_reader_keeps_its_version_while_a_writer_merges_it_away() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = saved_map(folder.path(), 10);
    let (reader, _) = SortedMap::open::<u32>(folder.path()).unwrap();
    assert!(reader.is_current());

    writer.write(vec![0; 4], Some(vec![1; 10_000]));
    writer.commit();
    writer.save(&0, Durability::Cached).unwrap();
    assert!(!reader.files[0].path.exists() && !reader.is_current());
    assert_eq!(reader.value(&[0; 4]).unwrap(), Some(vec![0; 2000]));
}

#[test]
fn a_copy_opens_but_was_not_made_here_and_one_that_goes_on_elsewhere_leaves_the_first_alone() {
    let [first, copy, second] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let mut map = saved_map(first.path(), 300);
    for path in files::entries_of(first.path()) {
        fs::copy(&path, copy.path().join(path.file_name().unwrap())).unwrap();
    }
    assert!(map.was_made_here() && !SortedMap::open::<u32>(copy.path()).unwrap().0.was_made_here());

    map.continue_in(second.path());
    map.write(vec![9], Some(Vec::new()));
    map.commit();
    map.save(&0, Durability::Cached).unwrap();
    drop(map);
    let length = |folder: &Path| pairs(&SortedMap::open::<u32>(folder).unwrap().0, &[], &[]).unwrap().len();
    assert_eq!([length(first.path()), length(second.path())], [300, 301]);
}

#[test]
fn what_was_spilled_and_never_saved_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let mut map = saved_map(folder.path(), 10);
    map.write(vec![9], Some(vec![1; 10_000]));
    map.commit();
    map.spill().unwrap();
    drop(map);
    assert_eq!(files::entries_of(folder.path()).len(), 2);
    assert_eq!(SortedMap::open::<u32>(folder.path()).unwrap().0.value(&[9]).unwrap(), None);
}
