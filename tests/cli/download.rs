//! `acquire`, with a `url` or a `link`.

use ledger_schema::Digest;
use rustix::process::Signal;

use crate::{
    http::{Answer, Server},
    sandbox::{Sandbox, has_python, until},
};

fn content(salt: char) -> String {
    (0..20_000).map(|line| format!("{salt}{line:08}\n")).collect()
}

fn project(keys: &str) -> (Server, Sandbox) {
    let server = Server::serving(content('a'));
    let stage =
        format!("[stage.source]\nkind = 'acquire'\nurl = '{}'\nout = 'sources/data'\n{keys}", server.url);
    (server, Sandbox::with_pipeline(&stage))
}

fn pin(salt: char) -> String {
    format!("sha256 = '{}'", Digest::of(content(salt)))
}

pub fn assert_nothing_partial(sandbox: &Sandbox) {
    // The empty folders of a killed process stay in the ledger until `gc`.
    let partial = "find sources -mindepth 1 ! -path sources/data; find .stagelog/tmp -type f -size +0";
    assert_eq!(sandbox.ok(&format!("({partial}) 2>/dev/null || true")), "");
}

/// Stops a download with `signal`, once 1,000 bytes have arrived.
pub fn stop_midway(server: &Server, sandbox: &Sandbox, signal: Signal) {
    server.with(|state| state.script.push_back(Answer::Stall(1000)));
    let run = sandbox.start("stagelog run source");
    until("a part", || !sandbox.run("find .stagelog/tmp -name data -size 1000c").stdout.is_empty());
    run.signal(signal);
    run.wait();
    assert!(!sandbox.has("sources/data"));
    server.starts();
}

#[test]
fn it_retries_and_resumes_through_errors_cuts_and_redirects() {
    let (server, sandbox) = project(&pin('a'));
    let script = [Answer::Head("503 Busy\r\nRetry-After: 1"), Answer::Head("302 Found\r\nLocation: /moved")];
    // More cuts than failures are allowed in a row.
    server.with(|state| state.script.extend(script.into_iter().chain([(); 6].map(|()| Answer::Cut(100)))));
    sandbox.expect("stagelog run", 0, "trying again in 1.0 s").says("600 B of 195.31 KiB");
    assert_eq!(server.starts(), [0, 0, 0, 100, 200, 300, 400, 500, 600]);
    assert_eq!(sandbox.read("sources/data"), content('a'));
    assert_eq!(sandbox.last("source.acquired")["url"], server.url);
    assert_nothing_partial(&sandbox);
    assert_eq!((sandbox.outcomes("", 0), server.starts()), ("source:up-to-date".into(), vec![]));
}

#[test]
fn a_stopped_download_is_taken_up_by_the_next_run() {
    for signal in [Signal::KILL, Signal::TERM] {
        let (server, sandbox) = project("");
        stop_midway(&server, &sandbox, signal);
        sandbox.expect("stagelog status", 0, "interrupted");
        sandbox.ok("stagelog run");
        assert_eq!((sandbox.read("sources/data"), server.starts()), (content('a'), vec![1000]));
        assert_nothing_partial(&sandbox);
    }
}

#[test]
fn two_versions_of_a_file_are_never_joined() {
    let first = Some("\"1\"");
    let second = Some("\"2\"");
    for (etags, ignores_if_range, ignores_range, keys, starts) in [
        ([first, second], false, false, String::new(), vec![1000]),
        ([first, second], true, false, String::new(), vec![1000, 0]),
        ([first, None], true, false, String::new(), vec![1000, 0]),
        ([first, first], false, true, String::new(), vec![1000]),
        ([None, None], false, false, String::new(), vec![0]),
        ([Some("W/\"1\""); 2], false, false, String::new(), vec![0]),
        ([None, None], false, false, pin('b'), vec![1000, 0]),
    ] {
        let (server, sandbox) = project(&keys);
        server.with(|state| state.etag = etags[0]);
        stop_midway(&server, &sandbox, Signal::KILL);
        server.with(|state| {
            (state.content, state.etag) = (content('b').into(), etags[1]);
            (state.ignores_if_range, state.ignores_range) = (ignores_if_range, ignores_range);
        });
        sandbox.ok("stagelog run");
        assert!(sandbox.read("sources/data") == content('b'), "{etags:?} {keys}");
        assert_eq!(server.starts(), starts, "{etags:?} {keys}");
    }
}

#[test]
fn a_refusal_or_a_missed_pin_leaves_nothing() {
    let (server, sandbox) = project(&pin('b'));
    sandbox.expect("stagelog run", 2, "but is pinned to");
    server.with(|state| state.script.push_back(Answer::Head("404 Not Found")));
    sandbox.expect("stagelog run", 3, "the server answered 404 Not Found");
    assert_eq!(server.starts(), [0, 0]);
    server.with(|state| state.script.extend([(); 5].map(|()| Answer::Head("500 Oops"))));
    sandbox.expect("stagelog run", 3, "500 Internal Server Error, 5 times");
    assert!(!sandbox.has("sources/data"));
    assert_nothing_partial(&sandbox);

    sandbox.edit("stagelog.toml", "http://", "http://me:hunter2@");
    let refusal = sandbox.expect("stagelog run", 2, "must hold no user, password or token");
    assert!(!refusal.stdout.contains("hunter2") && !refusal.stderr.contains("hunter2"), "{refusal}");
    sandbox.ok("fails 1 grep -r hunter2 .stagelog");
}

#[test]
fn a_replay_takes_the_stored_copy_and_refetches_only_on_request() {
    let (server, sandbox) =
        project("[stage.count]\nrun = 'wc -l sources/data > n'\nin = 'sources/data'\nout = 'n'");
    sandbox.ok("stagelog run");
    server.starts();
    assert_eq!(
        (sandbox.verdicts("", 0), server.starts()),
        ("source:observed count:identical".into(), vec![])
    );
    assert_eq!(sandbox.verdicts("--refetch", 0), "source:identical count:identical");
    server.with(|state| state.script.push_back(Answer::Head("410 Gone")));
    assert_eq!(sandbox.verdicts("source --refetch", 3), "source:not-replayable");
    server.with(|state| state.content = content('b').into());
    assert_eq!(sandbox.verdicts("source --refetch", 1), "source:diverged");
    assert_eq!(sandbox.read("sources/data"), content('a'));
}

#[test]
fn https_needs_a_certificate_that_the_host_trusts() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox.ok("echo 1 > data.bin; for name in ours other; do openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
         -nodes -subj /CN=$name -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
         -keyout $name.key -out $name.pem; done");
    let _server = sandbox.start("python $ORACLES/tls_server.py ours.pem ours.key port");
    sandbox.await_file("port");
    let url = format!("https://127.0.0.1:{}/data.bin", sandbox.read("port"));
    sandbox.write("stagelog.toml", format!("[stage.source]\nkind = 'acquire'\nurl = '{url}'\nout = 'copy'"));
    sandbox.expect("SSL_CERT_FILE=other.pem stagelog run", 3, "certificate");
    sandbox.ok("SSL_CERT_FILE=ours.pem stagelog run; cmp copy data.bin");
}

#[test]
fn a_link_copies_nothing_and_is_never_written_through() {
    let (server, sandbox) = project("");
    let download = sandbox.read("stagelog.toml");
    for (archive, text) in [("old/data", "../old/data"), ("../data", "/data")] {
        sandbox.write(archive, "opened before\n");
        sandbox.write(
            "stagelog.toml",
            download.replace(&format!("url = '{}'", server.url), &format!("path = '{archive}'\nlink = true")),
        );
        sandbox.ok("stagelog run; stagelog run --force");
        assert!(sandbox.ok("readlink sources/data").trim().ends_with(text));
        assert_eq!(sandbox.last("source.acquired")["phase"], "opened_development");
        assert_eq!(
            (sandbox.outcomes("", 0), sandbox.verdicts("", 0)),
            ("source:up-to-date".into(), "source:identical".into())
        );
    }
    let link = sandbox.read("stagelog.toml");
    sandbox.write("stagelog.toml", "[stage.other]\nrun = 'echo mine > sources/data'\nout = 'sources/data'");
    sandbox.ok("stagelog run; echo precious > sources/data");
    sandbox.write("stagelog.toml", link);
    sandbox.ok("stagelog run; grep -r precious .stagelog/aside");
    sandbox.write("stagelog.toml", download);
    sandbox.ok("stagelog run; test ! -L sources/data");
    assert_eq!(sandbox.read("old/data") + &sandbox.read("../data"), "opened before\n".repeat(2));

    sandbox.write(
        "stagelog.toml",
        "[stage.source]\nkind = 'acquire'\npath = 'old/data'\nlink = true\nout = 'alias/data'",
    );
    sandbox.expect("ln -s old alias; stagelog run", 2, "is the data set itself");
    assert_eq!(sandbox.read("old/data"), "opened before\n");
}
