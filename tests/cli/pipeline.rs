//! Running `stagelog.toml`.

use crate::sandbox::Sandbox;

/// Out of order on purpose.
const CHAIN: &str = r#"
[stage.count]
run = "wc -l < build/sorted > count"
in = "build/sorted"
out = "count"

[stage.sort]
run = "sort shards/* > build/sorted"
in = "shards"
out = "build/sorted"
"#;

fn chain() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(CHAIN);
    sandbox.ok("mkdir shards; for name in a b c; do echo $name > shards/$name; done");
    sandbox
}

fn outcomes(sandbox: &Sandbox, flags: &str) -> String {
    sandbox.run(&format!("stagelog run --json {flags}")).stages("outcome")
}

#[test]
fn what_an_operator_sees() {
    let sandbox = chain();
    sandbox.show("stagelog run --dry-run");
    assert!(!sandbox.has(".stagelog") && !sandbox.has("build"));
    sandbox.show("stagelog run");
    sandbox.show("cd shards; mv a x; mv b a; mv x b; mv c d; stagelog status");
    sandbox.show("stagelog run");
    sandbox.show("echo 9 > count; stagelog status");
    sandbox.show("stagelog restore");
    sandbox.show("sed -i 's/wc -l/wc -c/' stagelog.toml; stagelog run --dry-run");
    sandbox.show("stagelog log");
    sandbox.assert_transcript("run");
}

#[test]
fn an_edit_that_keeps_size_and_time_still_reruns() {
    let sandbox = chain();
    sandbox.ok("stagelog run; touch -r shards/a then; echo z > shards/a; touch -r then shards/a");
    assert_eq!(outcomes(&sandbox, ""), "sort:ran count:ran");
    sandbox.ok("touch shards/*");
    assert_eq!(outcomes(&sandbox, ""), "sort:up-to-date count:up-to-date");
    assert_eq!(outcomes(&sandbox, "--force count"), "sort:up-to-date count:ran");
    assert_eq!(outcomes(&sandbox, "sort"), "sort:up-to-date");
    sandbox.expect("stagelog run srot", 2, "did you mean `sort`?");
    sandbox.expect("stagelog run --force --device cuda:0", 3, "hint:");
}

#[test]
fn a_failure_blocks_only_what_needs_it_and_loses_no_output() {
    let sandbox = chain();
    sandbox.ok("stagelog run");
    sandbox.write(
        "stagelog.toml",
        CHAIN.replace("sort shards", "false; sort shards") + "[stage.other]\nrun = 'true'",
    );
    assert_eq!(
        sandbox.run("stagelog run --json").exits(1).stages("outcome"),
        "sort:failed count:blocked other:ran"
    );
    assert_eq!(sandbox.read("build/sorted"), "a\nb\nc\n");
    sandbox.expect("stagelog status sort", 0, "its last run failed: the command exited with code 1");
}

#[test]
fn jobs_run_side_by_side_and_after_orders_them() {
    let meet = |own, other| {
        format!(
            "[stage.{own}]\nrun = 'touch {own}.here; until [ -e {other}.here ]; do sleep 0.01; done'\ntimeout = '1m'\n"
        )
    };
    let last = "[stage.last]\nrun = 'rm a.here b.here'\nafter = ['a', 'b']\n";
    let sandbox = Sandbox::with_pipeline(&format!("{last}{}{}", meet("a", "b"), meet("b", "a")));
    assert_eq!(outcomes(&sandbox, "--jobs 3"), "a:ran b:ran last:ran");
}

#[test]
fn a_killed_run_resumes_where_it_stopped() {
    let sandbox = chain();
    sandbox.edit("stagelog.toml", "wc -l", "[ -e ../began ] || { touch ../began; exec sleep 600; }; wc -l");
    let running = sandbox.start("stagelog run");
    sandbox.await_file("../began");
    sandbox.kill(running);
    sandbox.expect("stagelog status count", 0, "its last run was interrupted");
    assert_eq!(outcomes(&sandbox, ""), "sort:up-to-date count:ran");
}

#[test]
fn a_terminal_shows_progress() {
    let sandbox = Sandbox::with_pipeline("[stage.slow]\nrun = 'sleep 0.5'");
    let screen = sandbox.ok("TERM=xterm script -qec 'stty cols 80 rows 24; stagelog run' /dev/null");
    assert!(screen.contains(|c| ('\u{2800}'..='\u{28ff}').contains(&c)), "no spinner in {screen:?}");
    assert!(!sandbox.run("stagelog run --force").stderr.contains('\x1b'));
}

#[test]
fn a_bad_pipeline_file_is_refused_with_its_line() {
    let sandbox = Sandbox::new();
    for toml in [
        r#"[stage.a]\nrun = "true"\nouts = ["x"]"#,
        r#"[stages.a]\nrun = "true""#,
        r#"[stage.a]\nrun = "true\n"#,
        r#"[stage.a]\nrun = “true”"#,
        r#"[stage.a]\nkind = "aquire""#,
        r#"[stage.a]\nkind = "acquire"\nout = "x""#,
        r#"[stage.a]\nkind = "split"\ndata = "d"\ndataset = "s"\nout = "x"\nembargo = "one""#,
        r#"[stage.a]\nout = "x""#,
        r#"[stage.a]\nrun = "true"\nafter = ["b"]"#,
        r#"[stage.a]\nrun = "true"\nout = "x"\ncompare = "roughly""#,
        r#"[stage.a]\nrun = "true"\nout = "../x""#,
        r#"[stage.a]\nrun = "true"\n[stage.a]\nrun = "true""#,
        r#"[stage.a]\nrun = "true"\nout = "x"\n[stage.b]\nrun = "true"\nout = "./x/y""#,
        r#"[stage.a]\nrun = "true"\nin = "y"\nout = "x"\n[stage.b]\nrun = "true"\nin = "x"\nout = "y""#,
        "",
    ] {
        sandbox.show(&format!("printf '{toml}' > stagelog.toml; stagelog run"));
    }
    sandbox.assert_transcript("pipeline_refusals");
    assert_eq!(sandbox.ok("ls -A"), "stagelog.toml\n");
}

#[test]
fn a_rerun_deletes_neither_a_strangers_file_nor_the_only_good_output() {
    let sandbox = Sandbox::with_pipeline(
        "[stage.a]\nrun = 'mkdir -p d; echo $RESULT | tee d/a > o; [ $RESULT = good ]'\nout = ['d', 'o']\nstore = false",
    );
    sandbox.write("d/notes", "mine\n");
    sandbox.ok("export RESULT=good; stagelog run; stagelog run --force");
    sandbox.expect("RESULT=bad stagelog run --force", 1, "the last good");
    assert_eq!(
        sandbox.ok("cat .stagelog/aside/d.*/notes .stagelog/aside/d.*/a .stagelog/aside/o.*"),
        "mine\ngood\ngood\n"
    );
}

#[test]
fn two_files_with_one_stage_are_variants_in_one_folder_and_a_clash_in_two() {
    let sandbox = Sandbox::new();
    for (file, text) in [("a.toml", 1), ("b.toml", 2), ("other/c.toml", 3)] {
        sandbox.write(file, format!("[stage.train]\nrun = 'echo {text} > o'\nout = 'o'"));
    }
    sandbox.expect("stagelog run -f a.toml; stagelog run -f b.toml", 0, "a.toml has a stage train too");
    assert_eq!(sandbox.run("stagelog status --json").stages("state"), "train:up-to-date");
    assert_eq!(sandbox.run("stagelog status -f a.toml --json").stages("state"), "train:stale");
    sandbox.expect("stagelog run -f other/c.toml", 2, "b.toml has a stage train too");
}

#[test]
fn a_mistake_in_a_very_long_line_is_shown_in_an_excerpt() {
    let items = "'file', ".repeat(25_000);
    for line in [format!("in = [{items} oops, {items}]"), format!("{} = 1", "k".repeat(400_000))] {
        let sandbox = Sandbox::with_pipeline(&format!("[stage.a]\nrun = 'true'\n{line}"));
        let ended = sandbox.expect("stagelog run", 2, "stagelog.toml:3").says("…");
        assert!(ended.stderr.len() < 5000, "{} bytes", ended.stderr.len());
    }
}
