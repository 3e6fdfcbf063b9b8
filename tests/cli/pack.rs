//! `pack`, with checkpoints that PyTorch and NumPy wrote.

use crate::{
    sandbox::{Sandbox, has_python, has_torch},
    serve::{ANY_PORT, host, serve},
};

const TRAINING: &str = r#"
import os, torch
from safetensors.torch import save_file
torch.manual_seed(0)
frozen, weights = torch.randn(100_000), torch.randn(200_000)
os.makedirs("out")
for step in range(4, 12):
    weights += 1e-5 * torch.randn(200_000)
    torch.save({"frozen": frozen, "weights": weights}, f"out/step-{step}.pt")
    save_file({"weights": weights.bfloat16()}, f"out/step-{step}.safetensors")
"#;

/// Two versions of a large file, of which the second has two more bytes.
const GROWING: &str = "head -c 3000000 /dev/urandom > data; cp data ../first
    stagelog record size --in data --out size -- sh -c 'wc -c < data > size'
    echo 1 >> data; stagelog record size --in data --out size -- sh -c 'wc -c < data > size'";

#[test]
fn the_checkpoints_of_a_training_take_under_a_third_of_their_room_and_come_back_whole() {
    if !has_torch() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("train.py", TRAINING);
    sandbox.ok("$TORCH/python train.py; stagelog record keep --in out -- true; cp -a out ../whole");
    assert_eq!(sandbox.json("stagelog pack --dry-run --json")["objects"], 16);
    assert!(!sandbox.has(".stagelog/pieces"));

    let packing = sandbox.json("stagelog pack --json");
    let bytes = |field: &str| packing[field].as_u64().unwrap();
    assert!(packing["objects"] == 16 && 3 * bytes("packed_bytes") < bytes("plain_bytes"), "{packing}");
    let room = &sandbox.json("stagelog gc --json")["room"];
    assert!(room["packed"] == packing["packed_bytes"] && room["plain"].as_u64().unwrap() < 10_000, "{room}");
    assert_eq!(room["stages"][0]["name"], "keep");

    sandbox.expect("stagelog pack", 0, "nothing to pack");
    sandbox.ok("rm -r out; stagelog restore keep --inputs; diff -r out ../whole; stagelog verify --objects");
}

#[test]
fn packed_objects_are_replayed_compared_exported_and_served() {
    let sandbox = host();
    sandbox.ok(GROWING);
    let packing = sandbox.json("stagelog pack --json");
    assert!(packing["objects"] == 2 && packing["packed_bytes"].as_u64().unwrap() < 5_900_000, "{packing}");
    let before = sandbox.ok("find .stagelog/objects -size +100k");
    assert_eq!(before, "");

    assert_eq!(sandbox.verdicts("", 0), "size:identical");
    sandbox.ok("stagelog diff $(sha256sum < ../first | cut -c1-12) ../first");
    sandbox.ok("stagelog export ../site --objects all; stagelog export ../site.zip --objects all");
    sandbox.ok("stagelog verify ../site --objects; stagelog verify ../site.zip --objects");
    sandbox.ok("sum=$(sha256sum < data); cmp data ../site/objects/$(echo $sum | cut -c1-2)/$(echo $sum | cut -c3-64)");
    let (_server, url) = serve(&sandbox, ANY_PORT);
    sandbox.ok(&format!("stagelog verify {url} --objects"));
}

#[test]
fn gc_frees_the_pieces_of_a_dropped_version_and_repair_mends_a_damaged_one() {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!("{GROWING}; stagelog pack"));
    let room = &sandbox.json("stagelog gc --keep-runs 1 --keep-within 0 --json")["room"];
    assert!(room["packed_length"] == 3_000_002 && room["packed"].as_u64().unwrap() < 3_010_000, "{room}");
    sandbox.expect("stagelog gc", 0, "in packed ones");
    sandbox.ok("stagelog verify --objects");

    sandbox.damage(sandbox.ok("ls -S .stagelog/pieces/*/* | head -1").trim());
    sandbox.expect("stagelog verify --objects", 4, "does not match its digest; it is needed by size");
    sandbox
        .ok("stagelog repair --objects; stagelog verify --objects; stagelog pack; stagelog verify --objects");
}

#[test]
fn a_damaged_piece_is_mended_from_what_was_set_aside_or_by_writing_the_output_again() {
    let sandbox = Sandbox::new();
    let write = |count: u32| format!("stagelog record c --out o -- sh -c 'seq {count} > o'");
    sandbox.ok(&format!("{}; {}; stagelog pack", write(200_000), write(200_001)));
    let lost = sandbox.copy();
    lost.expect("rm -r .stagelog/pieces; stagelog verify --objects", 4, "`pieces` lacks a part of it");

    for piece in sandbox.ok("ls .stagelog/pieces/*/*").lines() {
        sandbox.damage(piece);
    }
    sandbox.expect(&write(5), 0, "of which the store has no copy");
    sandbox.expect("stagelog repair --objects", 4, "aside/o.");
    sandbox.ok(&format!("{}; stagelog verify --objects", write(200_000)));
}

#[test]
fn a_single_version_of_a_file_with_no_tensors_stays_plain() {
    if !has_python() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.ok("python -c 'import numpy as n; a = n.arange(1e5); n.save(\"a\", a); n.savez(\"b\", a); a.tofile(\"c\")'");
    sandbox.ok("stagelog record keep --in a.npy --in b.npz --in c -- true");
    assert_eq!(sandbox.json("stagelog pack --json")["objects"], 2);
    sandbox.ok("cmp c $(find .stagelog/objects -size +100k); stagelog verify --objects");
}
