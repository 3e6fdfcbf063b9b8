//! What keeps a long ledger and large inputs quick. The benchmarks have the times, and these tests the causes.

use crate::{
    sandbox::{JOURNAL, Sandbox},
    serve::{ANY_PORT, NOTE, host, serve},
};

/// Writes the file `long`, whose events take more than the 1 MiB that may wait for sled.
fn write_long_events(sandbox: &Sandbox) {
    sandbox
        .write("long", format!("{{\"kind\":\"x.long\",\"body\":\"{}\"}}\n", "x".repeat(30_000)).repeat(40));
}

#[test]
fn sled_is_fed_and_read_without_the_program_sync_and_restores_the_journal() {
    let sandbox = Sandbox::new();
    write_long_events(&sandbox);
    sandbox.write("../bin/sync", "#!/bin/sh\ntouch $SANDBOX/synced\n");
    sandbox.ok("chmod +x ../bin/sync; PATH=$SANDBOX/bin:$PATH
        stagelog init; stagelog append long; stagelog record a -- true; stagelog status; stagelog log > /dev/null
        stagelog verify | grep '^checked *the sled log'
        mv .stagelog/journal ../journal; stagelog repair; diff -r .stagelog/journal ../journal");
    assert!(sandbox.has(".stagelog/log/metadata") && !sandbox.has("../synced"));
}

#[test]
fn a_sled_that_is_damaged_within_is_made_again_once_it_cannot_be_fed() {
    let sandbox = Sandbox::new();
    write_long_events(&sandbox);
    sandbox.ok("stagelog init; stagelog append long");
    sandbox.ok("find .stagelog/log/*/ -type f -size +0 -exec sh -c 'yes | head -c 300 > $0' {} \\;");
    sandbox.expect("stagelog verify", 0, "not checked the sled log");
    sandbox.ok("stagelog append long; stagelog status");
    sandbox.expect("stagelog verify", 0, "checked     the sled log, against");
}

#[test]
fn a_killed_server_leaves_its_index_to_the_next_command() {
    let host = host();
    write_long_events(&host);
    let (server, url) = serve(&host, ANY_PORT);
    let sled_log = || host.ok("stat --format '%i %w' .stagelog/log");
    let before = sled_log();
    host.ok(&format!("stagelog append long --ledger {url}"));
    server.signal(rustix::process::Signal::KILL);
    server.wait();
    host.ok("stagelog status");
    assert_eq!(sled_log(), before);
    host.expect("stagelog verify", 0, "checked     the sled log, against");
}

#[test]
fn a_long_append_through_a_server_is_refused_whole() {
    let host = host();
    let elsewhere = host.copy();
    write_long_events(&elsewhere);
    elsewhere.ok("stagelog append long; stagelog append long");
    let mut lines = elsewhere.lines().split_off(2);
    host.write("sound", lines.concat());
    lines.swap(78, 79);
    host.write("swapped", lines.concat());

    let (_server, url) = serve(&host, ANY_PORT);
    host.expect(&format!("stagelog append --signed swapped --ledger {url}"), 4, "nothing was appended");
    assert_eq!(host.lines().len(), 2);
    host.expect(&format!("stagelog append --signed sound --ledger {url}"), 0, "appended 80 events");
}

#[test]
fn a_spool_uses_the_ledgers_index_and_keeps_its_own_only_for_a_copy() {
    let sandbox = Sandbox::new();
    sandbox.write("notes", "{\"kind\":\"x.note\",\"body\":1}\n".repeat(300));
    sandbox.ok("stagelog record a -- true; stagelog append notes; stagelog record b --spool spool -- true");
    assert!(!sandbox.has("spool/index"));

    let copy = sandbox.copy();
    let index = || copy.ok("stagelog record c --spool spool -- true; ls spool/index");
    assert_eq!(index(), index());
    copy.ok("stagelog push spool; stagelog verify; stagelog status a b c --spool spool");
}

#[test]
fn an_audit_goes_on_from_the_kept_state_and_says_what_it_has_not_read() {
    let sandbox = Sandbox::new();
    let audit = "stagelog verify . --since ../seen --keep ../seen";
    sandbox.ok(&format!("stagelog record a -- true; {audit}; {NOTE}"));
    sandbox.expect(audit, 0, "the 1 event since your checkpoint, and all rules");

    // One state serves a folder and its export.
    sandbox.ok(&format!("{NOTE}; stagelog export ../site; {NOTE}"));
    sandbox.expect("stagelog verify ../site --since ../seen --keep ../seen --strict", 0, "the 1 event since");
    sandbox.expect("stagelog verify --since ../seen --keep ../other", 0, "the 1 event since");
    sandbox.expect("stagelog verify --since ../other", 0, "the 0 events since");

    sandbox.ok(&format!("sed -i '2s/true/trve/' {JOURNAL}"));
    sandbox.expect(
        audit,
        0,
        "not checked whether the 5 events that you audited before are still stored whole",
    );
    sandbox.expect(&format!("{audit} --full"), 4, "event 1");
}

#[test]
fn why_reads_only_the_runs_behind_an_output_and_answers_as_the_whole_log_does() {
    let sandbox = Sandbox::new();
    sandbox.ok("rec() { name=$1; shift; stagelog record $name \"$@\"; }
        echo 0 > seed; echo early > notes
        for n in 1 2; do rec other --out others -- sh -c \"mkdir -p others; echo $n$n$n > others/file\"; done
        rec reader --in notes -- true; rec lookalike --out same -- sh -c 'echo early > same'
        for n in 1 2 3; do
            rec parts --in seed --out parts -- sh -c \"mkdir -p parts; echo fixed > parts/a; echo $n > parts/b\"
            test $n = 3 || { rm -rf mixed; mkdir mixed; cp parts/b mixed/copy; echo own > mixed/own; : > mixed/empty; }
            test $n = 3 || rec model --in parts/a --in mixed --in notes --out model -- sh -c 'cat mixed/* > model'
        done");
    for subject in ["model", "parts", "parts/a", "others/file", "same"] {
        let why = format!("stagelog why {subject} --json");
        assert_eq!(sandbox.ok(&why), sandbox.ok(&format!("{why} --trust $(stagelog key show)")), "{subject}");
    }

    sandbox.ok("rm $(grep -rl '\"file\"' .stagelog/objects | xargs grep -L 'parts\\|\"a\"\\|\"own\"')");
    assert_eq!(sandbox.run("stagelog why model").exits(0).stderr, "");
    sandbox.expect("stagelog why model --trust $(stagelog key show)", 0, "no sound manifest of 2 folders");
}

#[test]
fn the_status_of_one_stage_looks_at_what_it_needs_and_at_nothing_else() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.first = { run = "cp seed a", in = "seed", out = "a" }
        stage.second = { run = "cp a b", in = "a", out = "b" }
        stage.apart = { run = "true", in = "other" }"#,
    );
    sandbox.ok("echo 1 > seed; mkdir other; stagelog run; echo 2 > seed; mkfifo other/pipe");
    assert_eq!(sandbox.run("stagelog status second --json").exits(0).stages("state"), "second:waiting");
    sandbox.expect("stagelog status", 2, "is a pipe");
    sandbox.expect("rm other/pipe; stagelog status secnod", 2, "second");
}

/// Each command has 400 MB for its data, where it once took over a gigabyte.
#[test]
fn a_long_line_of_small_values_takes_little_memory_or_is_refused() {
    let sandbox = Sandbox::new();
    sandbox
        .write("events", format!("{{\"kind\":\"x.many\",\"body\":[{}0]}}", "{\"a\":[]},".repeat(1_000_000)));
    sandbox.ok("stagelog init; ulimit -d 400000; stagelog append events");

    sandbox.write("a.csv", "a,".repeat(3_000_000));
    sandbox.write("b.csv", "b,".repeat(3_000_000));
    sandbox.run("ulimit -d 400000; stagelog diff a.csv b.csv").says("more than 250000 cells");
    sandbox
        .write("stagelog.toml", format!("stage.a = {{ run = 'true', in = [{}] }}", "1,".repeat(7_000_000)));
    sandbox.expect("ulimit -d 400000; stagelog status", 2, "more than a million commas");
}
