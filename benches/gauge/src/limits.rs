//! What this host can do at best, with the libraries and build flags that stagelog has.

use std::{
    fs::File,
    hint::black_box,
    io::Write as _,
    os::unix::fs::FileExt as _,
    time::{Duration, Instant},
};

use ed25519_dalek::{Signer as _, SigningKey};
use ledger_schema::{Chain, Digest, Draft, PrivateKey, first_forgery, merkle::Tree};
use serde_json::{Value, json};

use crate::Result;

/// About the length of an event.
const MESSAGE: [u8; 600] = [b'x'; 600];
const BLOCK_BYTES: usize = 256 << 10;

/// Rates are for a second, and for one core unless they say otherwise.
pub fn measure() -> Result<Value> {
    let key = SigningKey::from_bytes(&[1; 32]);
    let public = key.verifying_key();
    let signature = key.sign(&MESSAGE);
    let block = vec![1; 128 << 10];
    let verify = || public.verify_strict(black_box(&MESSAGE), &signature).expect("it was signed");
    let mut file = File::create("gauge.sync")?;
    let syncs = rate(|| file.write_all(&MESSAGE).and_then(|()| file.sync_data()).expect("it can be written"));
    std::fs::remove_file("gauge.sync")?;
    Ok(json!({
        "cores": cores(),
        "sign": rate(|| key.sign(black_box(&MESSAGE))),
        "verify_strict": rate(verify),
        "verify_strict_all_cores": on_all_cores(|_| rate(verify)).iter().sum::<f64>(),
        "verify_batch": batch_rate()?,
        "sha256_bytes": rate(|| Digest::of(black_box(&block))) * block.len() as f64,
        "syncs": syncs,
    }))
}

/// By ZIP-215's rule, with one signer.
fn batch_rate() -> Result<f64> {
    let key = PrivateKey::from_seed([1; 32]);
    let mut chain = Chain::new([1; 16].into(), [2; 16].into(), [3; 16].into(), key.public().id());
    let draft = Draft::asserted("x.padded", &format!("\"{:.<200}\"", ""))?;
    let time = "2026-01-01T00:00:00Z".parse()?;
    let sign = |_| Ok(chain.link(draft.clone(), time, || Tree::default().head())?.sign(&key));
    let entries = (0..4096).map(sign).collect::<Result<Vec<_>>>()?;
    let batch: Vec<_> = entries.iter().map(|entry| (entry, key.public())).collect();
    Ok(rate(|| assert_eq!(first_forgery(&batch, [4; 32]), None)) * batch.len() as f64)
}

/// The seconds that it takes all cores to read these files.
pub fn read(paths: &[&str]) -> Result<Value> {
    let files = paths.iter().map(File::open).collect::<std::io::Result<Vec<_>>>()?;
    let start = Instant::now();
    on_all_cores(|core| {
        // Some processors copy slowly to a place that is not aligned.
        let mut bytes = vec![0; BLOCK_BYTES + 64];
        let start = bytes.as_ptr().addr().wrapping_neg() % 64;
        for file in &files {
            let share = file.metadata().expect("it is open").len() / cores() as u64 / 4096 * 4096;
            for offset in (core as u64 * share..(core as u64 + 1) * share).step_by(BLOCK_BYTES) {
                file.read_at(&mut bytes[start..][..BLOCK_BYTES], offset).expect("it can be read");
            }
        }
    });
    Ok(json!({ "seconds": start.elapsed().as_secs_f64() }))
}

/// The best of several spells, since other work can only lower it.
fn rate<T>(mut work: impl FnMut() -> T) -> f64 {
    let spell = |_| {
        let start = Instant::now();
        let mut rounds = 0;
        while start.elapsed() < Duration::from_millis(200) {
            black_box(work());
            rounds += 1;
        }
        f64::from(rounds) / start.elapsed().as_secs_f64()
    };
    (0..3).map(spell).fold(0.0, f64::max)
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn on_all_cores<T: Send>(work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..cores()).map(|core| scope.spawn(move || work(core))).collect();
        threads.into_iter().map(|thread| thread.join().expect("it did not panic")).collect()
    })
}
