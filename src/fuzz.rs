//! Feeds arbitrary bytes to every parser that is ours. None may panic, hang or take much memory.
//!
//! `scripts/fuzz` runs each target under libFuzzer. `cargo test` runs it on `tests/fuzz/TARGET`, which holds seeds
//! and past findings, and on seeded mutations of those.

use std::{collections::BTreeMap, path::PathBuf};

use ledger_schema::{
    Body, Checkpoint, Digest, Entry, Note, PrivateKey, StagePath, VerifierKey, WitnessKey,
    body::{Contract, Tolerance, Verdict},
    canonical, manifest,
    tiles::Tile,
};

use crate::{
    audit::{proof::Proof, witness},
    base::{project::Project, quantity},
    formats::{
        bench, diff,
        diff::{Side, Terms},
        loaded_file::LoadedFile,
        metrics::MetricsFile,
        onnx::OnnxModel,
        profile,
        profile::{JobSteps, Query},
        shell_quoting, table,
        tensors::TensorFile,
        values::{self, EditedFile, NestedValue, ValueFormat},
    },
    host::{docker, environment::gpu},
    kinds,
    kinds::handoff,
    pipeline::{Pipeline, contract},
    store::{
        objects::{DockerIgnore, Pattern},
        statements,
    },
};

type FuzzTarget = fn(&[u8]);

/// Each target gives all its bytes to a family of parsers.
const TARGETS: [(&str, FuzzTarget); 13] = [
    ("ledger", ledger),
    ("pipeline", pipeline),
    ("tables", tables),
    ("benchmarks", benchmarks),
    ("profiles", profiles),
    ("containers", containers),
    ("checkpoints", checkpoints),
    ("onnx", models),
    ("archives", archives),
    ("typed-tables", typed_tables),
    ("models", other_models),
    ("reports", reports),
    ("values", parameters_and_metrics),
];

#[cfg(feature = "fuzz")]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static TARGET: std::sync::LazyLock<FuzzTarget> = std::sync::LazyLock::new(|| {
        let name = std::env::var("STAGELOG_FUZZ").expect("STAGELOG_FUZZ names a target");
        // On this thread alone, a run takes the same paths each time.
        rayon::ThreadPoolBuilder::new()
            .num_threads(1)
            .use_current_thread()
            .build_global()
            .expect("it is the first pool");
        TARGETS.iter().find(|(own, _)| *own == name).expect("there is such a target").1
    });
    TARGET(bytes);
});

/// Writes the bytes to a temporary file, for a parser that takes a path.
fn saved(name: &str, bytes: &[u8]) -> PathBuf {
    thread_local!(static FOLDER: tempfile::TempDir = tempfile::tempdir().unwrap());
    let path = FOLDER.with(|folder| folder.path().join(name));
    std::fs::write(&path, bytes).unwrap();
    path
}

fn loaded_file(bytes: &[u8]) -> LoadedFile {
    LoadedFile { path: "file".to_owned(), bytes: bytes.to_vec() }
}

fn ledger(bytes: &[u8]) {
    if let Ok(entry) = Entry::parse(bytes) {
        assert_eq!(entry.line().as_bytes(), bytes);
        let _ = Body::parse(&entry.event().kind, entry.event().body.get());
    }
    for name in manifest::decode(bytes).iter().flat_map(BTreeMap::keys) {
        assert!(name.as_bytes().split(|&byte| byte == b'/').all(|part| !matches!(part, b"" | b"." | b"..")));
    }
    for path in handoff::manifest::HandoffManifest::parse(bytes)
        .iter()
        .flat_map(handoff::manifest::HandoffManifest::paths)
    {
        assert!(path.parse::<StagePath>().unwrap().is_inside());
    }
    let tile = Tile::bundles(0, 2).next().unwrap();
    let _ = tile.read_entries(bytes);
    let _ = tile.read_hashes(bytes);
    if let Some(request) = witness::CosignRequest::parse(bytes) {
        assert!(witness::CosignRequest::parse(request.to_string().as_bytes()).is_some());
    }
    let Ok(text) = str::from_utf8(bytes) else { return };
    let _ =
        Proof::parse(text).map(|proof| proof.check(Digest::of(""), PrivateKey::from_seed([1; 32]).public()));
    let _ = text.parse::<WitnessKey>();
    let _ = Tile::parse(text).map(|tile| tile.lies_in(9));
    if let Ok(respelled) = canonical::respell(text) {
        let is_shallow = text.matches(['[', '{']).count() < canonical::MAX_DEPTH;
        assert!(
            !is_shallow
                || (canonical::is_canonical(&respelled)
                    && canonical::is_canonical(text) == (respelled == text))
        );
    }
    let _ = statements::parse_statement(text);
    let _ = text.parse::<VerifierKey>();
    if let Ok(note) = text.parse::<Note>() {
        let key = PrivateKey::from_seed([1; 32]);
        let own = VerifierKey::new("test", key.public()).unwrap();
        assert!(Checkpoint::open(&note, &own).is_err());
        // With a signature that holds, the text itself is read.
        let _ = note.sign("test", &key).map(|note| Checkpoint::open(&note, &own));
    }
}

fn pipeline(bytes: &[u8]) {
    let file = saved("stagelog.toml", bytes);
    let folder = crate::base::os::files::parent(&file);
    let _ = Pipeline::load(&file, &Project::around(folder, folder).unwrap());
    let line = String::from_utf8_lossy(bytes.split(|&byte| byte == b'\n').next().unwrap_or_default());
    let _ = contract::parse_contract(&line);
    let _ = quantity::parse_timeout(&line);
    let _ = quantity::parse_memory(&line);
    let _ = Pattern::new(&line);
}

fn tables(bytes: &[u8]) {
    let _ = table::read(bytes, "table", table::TableUse::default(), |row| {
        assert!(row.iter().all(|value| value.is_finite()));
        Ok(())
    });
    // A time series, its totals and an item, with a form feed between them.
    let parts: Vec<_> = bytes.splitn(3, |&byte| byte == 0x0c).map(loaded_file).collect();
    let [timeseries, totals, item] = [0, 1, 2].map(|at| parts.get(at).map(|part| part.path.clone()));
    let _ = profile::audit::Files { timeseries, totals, item, data: Some("RSS".to_owned()) }.audit(&parts);
    compared(bytes, "table.csv");
    compared(bytes, "text");
}

fn benchmarks(bytes: &[u8]) {
    let sides = bench::Sides {
        first: vec![loaded_file(bytes)],
        second: vec![loaded_file(&nudged(bytes))],
        baseline: None,
    };
    for read in [serde_json::json!({}), serde_json::json!({"key_fields": ["name"], "value_field": "time"})] {
        let settings = serde_json::from_value(serde_json::json!({"second": "file", "read": read})).unwrap();
        let _ = bench::compare("fuzz", &sides, &settings);
    }
    compared(bytes, "values.json");
}

fn profiles(bytes: &[u8]) {
    let file = loaded_file(bytes);
    let steps = JobSteps::default();
    let _ = profile::read_node(&file, "a");
    let Ok(profile) = profile::read_merged(&file) else { return };
    for series in profile.series(&steps) {
        let Ok(selection) = profile.select(&Query { steps: &steps, node: None, series }) else { continue };
        for extract in [selection.time_series(), selection.totals()].into_iter().chain(selection.item("RSS"))
        {
            assert!(
                !extract.csv.split([',', '\n']).any(|cell| cell.starts_with(['=', '@', '+', '\t', '\r']))
            );
        }
    }
}

fn containers(bytes: &[u8]) {
    let _ = docker::archive::resolve(&saved("image.tar", bytes), None, None);
    let Ok(text) = str::from_utf8(bytes) else { return };
    let _ = docker::dockerfile::pin(text, "Dockerfile", ("base", "sha256:0"), &BTreeMap::new());
    let _ = DockerIgnore::parse(text).map(|ignore| ignore.ignores("a/b.py".as_ref()));
    let _ = gpu::parse_cards(text);
    let _ = kinds::check_addition(text);
    for line in text.lines() {
        let _ = kinds::Binding::parse(line);
    }
}

fn checkpoints(bytes: &[u8]) {
    let _ = TensorFile::read(&saved("tensors", bytes), &["w"]);
    compared(bytes, "checkpoint");
    compared(bytes, "model.pkl");
}

fn models(bytes: &[u8]) {
    let _ = OnnxModel::read(&saved("model.onnx", bytes));
    compared(bytes, "model.onnx");
}

fn archives(bytes: &[u8]) {
    let _ = handoff::archive::unpack(bytes);
    compared(bytes, "archive");
}

fn parameters_and_metrics(bytes: &[u8]) {
    for path in ["m.json", "m.jsonl", "m.yaml", "m.toml", "m.csv"] {
        let _ = MetricsFile::read(&LoadedFile { path: path.to_owned(), bytes: bytes.to_vec() });
    }
    let Ok(text) = str::from_utf8(bytes) else { return };
    shell_quoting::quoting_after(text);
    let value = NestedValue::typed("[1, x]").unwrap();
    for format in [ValueFormat::Yaml, ValueFormat::Toml, ValueFormat::Json] {
        let Ok(table) = NestedValue::parse_table(text, format) else { continue };
        for (key, _) in table.leaves("").iter().take(3) {
            let _ = values::with_value(text, format, key, &value, EditedFile::Copy);
        }
    }
}

fn typed_tables(bytes: &[u8]) {
    compared(bytes, "table");
}

fn other_models(bytes: &[u8]) {
    compared(bytes, "model");
}

fn reports(bytes: &[u8]) {
    for name in ["report", "settings.yaml", "settings.toml"] {
        compared(bytes, name);
    }
}

/// Returns the bytes with one bit changed, at a place that the bytes themselves choose.
fn nudged(bytes: &[u8]) -> Vec<u8> {
    let mut nudged = bytes.to_vec();
    let place = bytes.iter().fold(0_usize, |hash, &byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    if !bytes.is_empty() {
        nudged[place % bytes.len()] ^= 1;
    }
    nudged
}

/// Compares the bytes with a nudged copy. The verdict must agree with the two content digests.
fn compared(bytes: &[u8], name: &str) {
    let a = Side::of(bytes.to_vec());
    let b = Side::of(nudged(bytes));
    let volatile = ["/*/at".to_owned()];
    let terms = Terms {
        volatile: &volatile,
        ..Terms::new(Contract::Tolerance(Tolerance::builder().rtol(1e-6).build()))
    };
    let [left, right] = [&a, &b].map(|side| diff::content_digest(side, name, terms));
    if let (Ok(found), Ok(left), Ok(right)) = (diff::compare(&a, &b, name, terms), left, right) {
        assert_eq!(found.verdict <= Verdict::SameContent, left == right);
        // The differences go into events, so they must have a canonical form.
        canonical::to_string(&found.differences);
        diff::advice::loosening(&found, terms);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, panic::catch_unwind, path::Path};

    const MUTATIONS: usize = 40;

    #[test]
    fn seeds_findings_and_their_mutations_break_no_parser() {
        let mut random = fastrand::Rng::with_seed(7);
        for (name, target) in super::TARGETS {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fuzz").join(name);
            let mut files: Vec<_> =
                fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
            files.sort();
            assert!(!files.is_empty(), "{name} has no seed");
            for (file, round) in files.iter().flat_map(|file| (0..=MUTATIONS).map(move |round| (file, round)))
            {
                let mut bytes = fs::read(file).unwrap();
                for _ in 0..round.min(3).min(bytes.len().saturating_sub(1)) {
                    let at = random.usize(..bytes.len());
                    match random.u8(..4) {
                        0 => bytes[at] = random.u8(..),
                        1 => bytes[at] ^= 1 << random.u8(..8),
                        2 => bytes.insert(at, bytes[random.usize(..bytes.len())]),
                        _ => bytes = [&bytes[..at], &bytes[at + 1..]].concat(),
                    }
                }
                assert!(catch_unwind(|| target(&bytes)).is_ok(), "mutation {round} of {}", file.display());
            }
        }
    }
}
