//! `diff`, on files that the real libraries and tools wrote.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, has_python, has_torch};

pub fn diff(sandbox: &Sandbox, arguments: &str) -> Value {
    let ended = sandbox.run(&format!("stagelog diff --json {arguments}"));
    let report = ended.json();
    ended.exits((report["ok"] != true).into());
    report
}

/// The verdict, and the place of each difference.
pub fn brief(sandbox: &Sandbox, arguments: &str) -> String {
    let report = diff(sandbox, arguments);
    let place = |found: &Value| {
        [&found["member"], &found["place"]]
            .map(Value::as_str)
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(":")
    };
    let places: Vec<_> = report["differences"].as_array().unwrap().iter().map(place).collect();
    format!("{} {}", report["verdict"].as_str().unwrap(), places.join(", ")).trim().to_owned()
}

fn with_tensors() -> Option<Sandbox> {
    if !has_python() {
        return None;
    }
    let sandbox = Sandbox::new();
    sandbox.ok("python $ORACLES/diff_files.py");
    Some(sandbox)
}

#[test]
fn every_type_in_every_format_has_the_distances_that_numpy_finds() {
    let Some(sandbox) = with_tensors() else { return };
    let expected = sandbox.read_json("expected.json");
    for (pair, tensors) in [
        ("a.safetensors b.safetensors", 7),
        ("a.npz b.npz", 6),
        ("same.npz b.npz", 6),
        ("a.onnx b.onnx", 7),
        ("same.onnx b/m.onnx", 7),
        ("a/m.onnx b/m.onnx", 7),
        ("a b", 7),
        ("same.npy b.npy", 1),
    ] {
        let report = diff(&sandbox, pair);
        let found: Vec<_> = report["differences"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|found| found["verdict"] == "diverged")
            .collect();
        assert_eq!(found.len(), tensors, "{pair}: {report:#}");
        for found in found {
            let name = found["place"].as_str().map_or("f32", |place| place.rsplit('/').next().unwrap());
            assert_eq!(
                json!({"index": found["index"], "distance": found["distance"]}),
                expected[name],
                "{name} of {pair}"
            );
        }
    }
}

#[test]
fn packaging_is_named_and_is_no_content() {
    let Some(sandbox) = with_tensors() else { return };
    assert_eq!(brief(&sandbox, "a.safetensors same.safetensors"), "same-content metadata");
    assert_eq!(brief(&sandbox, "a.npy same.npy"), "same-content byte order, memory order");
    assert_eq!(brief(&sandbox, "a.npz same.npz"), "same-content compression, memory order, order");
    assert_eq!(brief(&sandbox, "a.onnx same.onnx"), "same-content");
    assert_eq!(brief(&sandbox, "a.onnx a/m.onnx"), "same-content");
    assert_eq!(brief(&sandbox, "a.onnx sigmoid.onnx"), "diverged graph/node/y/op_type");
    assert_eq!(brief(&sandbox, "a.npz a.safetensors"), "diverged bf16, format");
}

#[test]
fn nan_zero_types_and_shapes_are_as_documented() {
    let Some(sandbox) = with_tensors() else { return };
    let verdict = |pair: &str, contract: &str| {
        diff(&sandbox, &format!("{pair} --compare {contract}"))["verdict"].take()
    };
    assert_eq!(verdict("nan.npy other-nan.npy", "content"), "same-content");
    assert_eq!(verdict("zero.npy minus-zero.npy", "content"), "diverged");
    assert_eq!(verdict("zero.npy minus-zero.npy", "ulp=0"), "within-tolerance");
    for pair in ["nan.npy zero.npy", "inf.npy zero.npy", "zero.npy double.npy", "zero.npy row.npy"] {
        assert_eq!(verdict(pair, "atol=1e300,rtol=0.9,ulp=4000000000"), "diverged", "{pair}");
    }
    assert_eq!(verdict("big.npy bigger.npy", "ulp=4"), "diverged");
    assert_eq!(verdict("big.npy bigger.npy", "atol=1"), "within-tolerance");
}

#[test]
fn pytorch_files_are_read_as_data_through_strides_and_shared_storage() {
    let Some(sandbox) = has_torch().then(Sandbox::new) else { return };
    sandbox.ok("$TORCH/python $TESTS/torch/checkpoints.py");
    assert_eq!(brief(&sandbox, "a.pt renamed.pt"), "same-content archive name");
    assert_eq!(brief(&sandbox, "a.pt packed.pt"), "same-content archive name, storage, strides, order");
    assert_eq!(brief(&sandbox, "a.pt legacy.pt"), "same-content format");
    assert_eq!(brief(&sandbox, "a.pt later.pt"), "diverged best, epoch, archive name");
    assert_eq!(diff(&sandbox, "script.pt other-script.pt")["verdict"], "diverged");

    let report = diff(&sandbox, "packed.pt nudged.pt --compare ulp=1");
    let found = report["differences"].as_array().unwrap().iter().filter(|found| found["kind"] == "tensor");
    let found: Vec<_> =
        found.map(|found| json!([found["place"], found["index"], found["distance"]["max_ulp"]])).collect();
    assert_eq!(
        found,
        [
            json!(["views/base", [8, 9], 1.0]),
            json!(["views/part", [1, 2], 1.0]),
            json!(["views/turned", [9, 8], 1.0])
        ]
    );
    assert_eq!(report["verdict"], "within-tolerance");
    assert!(!sandbox.has("sprung"));
}

const ARCHIVES: &str = r#"
    mkdir -p one/sub one/empty; echo '{"a": 1, "b": [1, 2]}' > one/sub/m.json; echo text > one/t; ln one/t one/twin; ln -s t one/link
    truncate -s 3M one/holes; touch -d @1000000000 one/* one/sub/*
    tar -C one --sort=name -cf one.tar .
    tar -C one --owner=7 --mtime=@1100000000 --sparse -cf turned.tar twin t sub link holes empty
    cp -a one two; echo '{"b": [1, 3], "a": 1.0}' > two/sub/m.json; tar -C two --sort=name -czf two.tgz .
    cp -a one three; chmod +x three/holes; ln -sf sub three/link; rmdir three/empty
    for name in one two; do mkdir in-$name; tar -C $name -czf in-$name/inner.tgz sub; (cd in-$name; python -m zipfile -c ../$name.zip inner.tgz); done
    touch -d @1000000000 one.tar; gzip -c one.tar > early.tgz; touch -d @1200000000 one.tar; gzip -c one.tar > late.tgz
    cat one.tar turned.tar > joined.tar; head -c 200 early.tgz > cut.tgz
"#;

#[test]
fn archives_are_opened_at_any_depth_and_content_is_told_from_times_order_and_owners() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox.ok(ARCHIVES);
    assert_eq!(brief(&sandbox, "early.tgz late.tgz"), "same-content gzip time");
    assert_eq!(brief(&sandbox, "one.tar turned.tar"), "same-content owner, time, order");
    assert_eq!(brief(&sandbox, "one early.tgz"), "same-content format");
    assert_eq!(brief(&sandbox, "one two"), "diverged sub/m.json:/b/1");
    assert_eq!(brief(&sandbox, "one three"), "diverged empty, holes, link");
    assert!(brief(&sandbox, "one.zip two.zip").starts_with("diverged inner.tgz!sub/m.json:/b/1"));
    assert_eq!(diff(&sandbox, "one.zip two.zip --compare atol=1")["verdict"], "within-tolerance");
    sandbox.expect(
        "stagelog diff one.tar joined.tar --compare content",
        1,
        "not read as tar, because other bytes follow its end",
    );
    sandbox.expect("stagelog diff early.tgz cut.tgz --compare content", 1, "not read as gzip");
}

#[test]
fn the_content_digest_agrees_with_every_verdict() {
    let Some(sandbox) = has_torch().then(with_tensors).flatten() else { return };
    sandbox.ok(&format!("$TORCH/python $TESTS/torch/checkpoints.py; {ARCHIVES}"));
    let files =
        sandbox.ok("ls -d one two three a b *.tar *.tgz *.zip *.pt a.* b.* same.* *nan.npy *zero.npy | uniq");
    let files: Vec<_> = files.lines().collect();
    let outputs: String = files.iter().map(|file| format!(" --out copies/{file}")).collect();
    sandbox.ok(&format!(
        "mkdir copies; stagelog record all --compare content {outputs} -- cp -a {} copies",
        files.join(" ")
    ));
    let outputs = sandbox.last("stage.finished")["outputs"].take();
    let mut agreeing = 0;
    for (a, b) in (0..files.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
        let same = outputs[a]["content"].as_str().unwrap() == outputs[b]["content"];
        assert_eq!(
            diff(&sandbox, &format!("{} {} --compare content", files[a], files[b]))["ok"],
            same,
            "{} {}",
            files[a],
            files[b]
        );
        agreeing += usize::from(same);
    }
    assert!(agreeing >= 20, "{agreeing}");
}

#[test]
fn nothing_that_a_program_could_read_passes_for_packaging() {
    let Some(sandbox) = has_torch().then(with_tensors).flatten() else { return };
    sandbox.ok("$TORCH/python $TESTS/torch/checkpoints.py; (cat a.npz; echo more) > trailing.npz; cat b.npz a.npz > joined.npz");
    sandbox.ok(r#"printf 'x\n1\n\n2\n' > gap.csv; printf 'x\n1\n2\n' > whole.csv; echo '{"a":1,"a":2}' > twice; echo '{"a":[1,2]}' > list"#);
    for pair in [
        "a.npz trailing.npz",
        "a.npz joined.npz",
        "a.onnx labelled.onnx",
        "layers.pt swapped.pt",
        "number-key.pt text-key.pt",
        "gap.csv whole.csv",
        "twice list",
    ] {
        assert_eq!(diff(&sandbox, pair)["verdict"], "diverged", "{pair}");
    }
    assert_eq!(diff(&sandbox, "tuples.pt turned-tuples.pt")["verdict"], "same-content");
    sandbox.ok(r"printf 'x,y\nnan,1\n' > a.csv; printf 'x,y\n-nan,1\n' > b.csv; stagelog diff a.csv b.csv --compare ulp=0");
    sandbox.expect(
        "ulimit -n 64; stagelog diff scattered/m.onnx a.onnx; stagelog diff scattered a",
        1,
        "diverged",
    );
}

#[test]
fn what_a_user_sees() {
    let sandbox = Sandbox::new();
    let pairs = [
        (
            "json",
            r#"{"loss": 0.25, "a/b": NaN, "run": {"started": 1}, "id": 9007199254740993}"#,
            r#"{"run":{"started":2},"a/b":NaN,"loss":0.25000001,"id":9007199254740992,"new":null}"#,
            "--volatile /run/started",
        ),
        ("spaced.json", r#"{"a": 1.0, "b": "é"}"#, r#"{"b":"\u00e9","a":1}"#, "--compare content"),
        ("twice.json", r#"{"a": 1, "a": 2}"#, r#"{"a": 2}"#, ""),
        (
            "jsonl",
            "{\"time\":1,\"x\":1}\n{\"time\":2,\"x\":2}\n",
            "{\"time\":3,\"x\":1}\n{\"time\":4,\"x\":2}\n",
            "",
        ),
        (
            "csv",
            "id,loss,note\n1,0.5,a\n2,0.25,\"b, c\"\n",
            "id,loss,note\n1,0.5,a\n2,0.2500001,\"b, d\"\n3,1,e\n",
            "--compare rtol=1e-6",
        ),
        ("columns.csv", "a,b,c\n1,2,3\n", "c,a,d\n3,5,0\n", ""),
        ("rows.csv", "a,b\n1,x\n2,y\n", "a,b\n2,y\n1,x\n", ""),
        ("crlf.csv", "a,b\n1,2\n", "a,b\r\n1,2\r\n", ""),
        ("crlf.txt", "one\ntwo\n", "one\r\ntwo\r\n", "--compare content"),
        ("sorted.txt", "B\na\n", "a\nB\n", ""),
        (
            "log",
            "step 1: loss=0.1234567 (v2)\n",
            "step 1: loss=0.1234568 (v2)\n",
            "--compare '{ rtol = 1e-5 }'",
        ),
        ("grown.txt", "a\nb\nc\nd\n", "a\nnew \x1b[2J\nb\nc\nd\n", ""),
        ("bin", "\0\x01\x02\x03", "\0\x01\x7f\x03\x04", ""),
        ("broken.json", "{\"a\": 1", "{\"a\": 2", ""),
    ];
    for (name, a, b, flags) in pairs {
        sandbox.write(&format!("a.{name}"), a);
        sandbox.write(&format!("b.{name}"), b);
        sandbox.show(format!("stagelog diff a.{name} b.{name} {flags}").trim());
    }
    for arguments in [
        "a.bin a.bin",
        "a.bin absent",
        "a.bin /dev/null",
        "a.bin b.bin --compare observed",
        "a.json b.json --compare bytes --volatile /id",
    ] {
        sandbox.show(&format!("stagelog diff {arguments}"));
    }
    sandbox.show("cat b.log | stagelog diff a.log /dev/stdin");
    sandbox.assert_transcript("diff");
}

#[test]
fn stored_objects_are_named_by_digest_and_rehashed() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a --out d --out t.csv -- sh -c 'mkdir d; echo 1 > d/f; printf \"a,b\\n1,2\\n\" > t.csv'; echo 2 > d/f; sed s/2/3/ t.csv > new");
    let [folder, table] =
        [0, 1].map(|at| sandbox.last("stage.finished")["outputs"][at]["digest"].as_str().unwrap().to_owned());
    assert_eq!(brief(&sandbox, &format!("{folder:.12} d")), "diverged f:line 1");
    assert_eq!(brief(&sandbox, &format!("sha256:{table} new")), "diverged column b");
    sandbox.ok("chmod -R u+w .stagelog");
    sandbox.damage(&format!(".stagelog/objects/{}/{}", &table[..2], &table[2..]));
    sandbox.expect(&format!("stagelog diff {table} new"), 4, "does not match its digest");
    sandbox.expect("stagelog diff abcdef new", 2, "no digest that starts so");
}

#[test]
fn a_digest_keeps_the_format_of_its_name_after_a_stage_has_copied_it_under_another() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", "a,b\n1,2\n");
    sandbox.write("new", "a,b\n1,3\n");
    sandbox.ok("stagelog record copy --in t.csv --out t.bin -- cp t.csv t.bin; stagelog export ../site");
    let digest = sandbox.ok("sha256sum t.csv | head -c 7");
    for ledger in [".stagelog", "../site"] {
        assert_eq!(brief(&sandbox, &format!("{digest} new --ledger {ledger}")), "diverged column b");
    }
}

#[test]
fn nesting_and_expansion_are_refused_past_their_limits() {
    let sandbox = Sandbox::new();
    sandbox.ok("echo 1 > a; echo 2 > b; for i in 1 2 3 4 5 6 7 8; do for f in a b; do gzip -n $f; mv $f.gz $f; done; done");
    assert_eq!(brief(&sandbox, "a b"), "diverged line 1");
    sandbox.expect("gzip -n a b; stagelog diff a.gz b.gz", 2, "nested more than 8 deep");
    sandbox.ok("head -c 20M /dev/zero | gzip > part; for i in $(seq 200); do cat part; done | gzip > bomb");
    sandbox.expect(
        "ulimit -d 262144; stagelog diff bomb part",
        2,
        "expands to more than 1100 times its size",
    );
}

#[test]
fn checkpoints_far_larger_than_the_memory_allowed_are_compared() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    let script = "import numpy as np
for name, order, value in [('a', False, 1), ('b', True, 2)]:
    np.lib.format.open_memmap(name, 'w+', np.float64, (1000, 20000), order)[999, 12345] = value";
    sandbox.write("make.py", script);
    let ended = sandbox.run("python make.py; ulimit -d 131072; RAYON_NUM_THREADS=2 stagelog diff a b");
    ended
        .exits(1)
        .says("1 of 20000000 elements differs in f64[1000, 20000], first at [999, 12345]: 1.0 → 2.0");
}

#[test]
fn compression_is_packaging_alone_and_around_tar() {
    let sandbox = Sandbox::new();
    sandbox.ok(r"mkdir d e; printf 'a,b\n1,2\n' > d/t.csv; printf 'a,b\n1,3\n' > e/t.csv; tar -cf d.tar -C d .; tar -cf e.tar -C e .");
    for (program, ending) in [("zstd", "zst"), ("xz", "xz"), ("bzip2", "bz2")] {
        if !sandbox.finds(program) {
            continue;
        }
        sandbox.ok(&format!(
            "p={program}; e={ending}; for f in d/t.csv e/t.csv d.tar e.tar; do $p -c $f > $(echo $f | tr / -).$e; done
            (head -n1 d/t.csv | $p; tail -n1 d/t.csv | $p) > parts.csv.$e
            (cat d-t.csv.$e; echo more) > trailing.csv.$e; head -c -3 d-t.csv.$e > cut.csv.$e
            cp d.tar deep.$e; for n in 1 2 3 4 5 6 7 8; do $p < deep.$e > next; mv next deep.$e; done"
        ));
        let brief = |pair: &str| brief(&sandbox, &pair.replace('*', ending));
        assert_eq!(brief("d-t.csv.* d/t.csv"), "same-content format", "{program}");
        assert_eq!(brief("d-t.csv.* parts.csv.*"), "same-content", "{program}");
        assert_eq!(brief("d-t.csv.* e-t.csv.*"), "diverged column b", "{program}");
        assert!(brief("d.tar.* d").starts_with("same-content"), "{program}");
        assert!(brief("d.tar.* e.tar.*").starts_with("diverged t.csv:column b"), "{program}");
        for bad in ["trailing", "cut"] {
            let command = format!("stagelog diff d-t.csv.{ending} {bad}.csv.{ending} --compare content");
            sandbox.expect(&command, 1, &format!("not read as {program}"));
        }
        sandbox.expect(&format!("stagelog diff deep.{ending} d.tar"), 2, "nested more than 8 deep");
    }
    if sandbox.finds("zstd") {
        sandbox.expect(
            "head -c 400M /dev/zero | zstd > bomb; stagelog diff bomb d.tar",
            2,
            "it expands to more than",
        );
    }
}

#[test]
fn a_stray_quote_is_content() {
    let sandbox = Sandbox::new();
    for (name, cell) in
        [("plain", "no means no"), ("stray", r#""no" means no"#), ("escaped", r#""""no"" means no""#)]
    {
        sandbox.write(&format!("{name}.tsv"), format!("a\tb\n{cell}\t1\n"));
        sandbox.write(&format!("{name}.csv"), format!("a,b\n{cell},1\n"));
    }
    assert_eq!(brief(&sandbox, "plain.tsv stray.tsv"), "diverged column a");
    assert_eq!(brief(&sandbox, "escaped.tsv stray.tsv"), "same-content");
    sandbox.expect("stagelog diff plain.csv stray.csv --compare content", 1, "text follows it in its cell");
}

#[test]
fn pickles_and_joblib_files_are_compared_by_their_values_and_never_run() {
    if !has_python() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.ok("python $ORACLES/pickle_files.py");
    let verdict = |pair: &str| diff(&sandbox, pair)["verdict"].as_str().unwrap().to_owned();
    let one_step_apart = |pair: &str, place: &str, index: Value| {
        let report = diff(&sandbox, &format!("{pair} --compare ulp=1"));
        assert_eq!(report["verdict"], "within-tolerance", "{pair}: {report}");
        let first = &report["differences"][0];
        assert_eq!((&first["place"], &first["index"]), (&json!(place), &index), "{pair}");
        assert_eq!(verdict(pair), "diverged");
    };
    for protocol in 0..=5 {
        one_step_apart(&format!("a{protocol}.pkl b{protocol}.pkl"), "/weights", json!([19, 29]));
        assert_eq!(verdict(&format!("trap{protocol}.pkl a{protocol}.pkl")), "diverged");
    }
    assert!(!sandbox.has("ran"));
    assert_eq!(verdict("a4.pkl b4.pkl --volatile /weights"), "same-content");
    sandbox.ok("cat a-lzma.joblib b-lzma.joblib > two.joblib");
    assert_eq!(verdict("a-lzma.joblib two.joblib"), "diverged");
    for method in ["zlib", "gzip", "bz2", "xz", "lzma", "lz4"] {
        assert_eq!(verdict(&format!("a.joblib a-{method}.joblib")), "same-content", "{method}");
        one_step_apart(&format!("a.joblib b-{method}.joblib"), "/weights", json!([19, 29]));
    }
    for ending in ["joblib", "pkl"] {
        assert_eq!(verdict(&format!("forest.{ending} forest-again.{ending}")), "same-content");
        let moved = brief(&sandbox, &format!("forest.{ending} forest-moved.{ending}"));
        assert!(
            moved.starts_with("diverged /<state>/estimators_/1/<state>/tree_/<state>/nodes/threshold"),
            "{moved}"
        );
    }
    for pair in [
        "a2.pkl a4.pkl",
        "a3.pkl a5.pkl",
        "records-a.npy records-same.npy",
        "records-a.joblib records-same.npy",
    ] {
        assert_eq!(verdict(pair), "same-content", "{pair}");
    }
    one_step_apart("records-same.npy records-b.npy", "score", json!([1]));
    one_step_apart("records-same.joblib records-b.joblib", "/score", json!([1]));
    sandbox.ok("stagelog diff objects-a.npy objects-b.npy --compare ulp=1");
    sandbox.ok("stagelog diff long-a.npy long-same.npy --compare content");
    assert_eq!(diff(&sandbox, "long-same.npy long-b.npy")["differences"][0]["index"], json!([2]));

    sandbox.ok("cat a4.pkl a4.pkl > two.pkl; head -c -9 a.joblib > cut.joblib");
    sandbox.expect("stagelog diff a4.pkl two.pkl --compare content", 1, "other bytes follow its end");
    sandbox.expect("stagelog diff a.joblib cut.joblib --compare content", 1, "cut short");
}

#[test]
fn what_pytorch_writes_twice_has_the_same_content() {
    if !has_torch() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.ok("for n in 1 2; do PYTHONHASHSEED=$n $TORCH/python $TESTS/torch/saved_twice.py $n; done");
    for length in [20, 21, 22] {
        sandbox.ok(&format!("stagelog diff 1/n.pt 1/{}.pt --compare content", "n".repeat(length)));
    }
    for file in ["script/m.pt", "bare.pkl"] {
        assert!(brief(&sandbox, &format!("1/{file} 2/{file}")).starts_with("same-content"), "{file}");
    }
    assert!(brief(&sandbox, "1/script/m.pt 2/script-changed/m.pt").starts_with("diverged"));
    assert_eq!(brief(&sandbox, "1/bare.pkl 2/bare-changed.pkl"), "diverged /w");
}
