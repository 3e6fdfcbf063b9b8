//! Objects and exports in a real S3 server.

use std::{
    io::{self, BufRead as _, BufReader, Read as _, Write as _},
    net::{Shutdown, TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
};

use crate::{
    sandbox::Sandbox,
    serve::{ANY_PORT, host, operator, serve},
    services::Service,
};

const CURL: &str = "curl -sf --aws-sigv4 aws:amz:us-east-1:s3 -u tester:open-sesame-9 -H x-amz-content-sha256:UNSIGNED-PAYLOAD";
const PIPELINE: &str = r#"
stage.big = { run = "head -c 40000000 /dev/zero > big; echo $AWS_SECRET_ACCESS_KEY", out = "big" }
stage.small = { run = "cat seed seed > small", in = "seed", out = "small" }
"#;
const NO_CACHE: &str = "rm -rf .stagelog/objects/*";

/// The URL under `prefix` of the object that a file of the project is.
fn url_of(sandbox: &Sandbox, prefix: &str, file: &str) -> String {
    let digest = sandbox.ok(&format!("sha256sum {file}"));
    format!("$AWS_ENDPOINT_URL/lab/{prefix}/objects/{}/{}", &digest[..2], &digest[2..64])
}

/// One server for all, since it takes a while to start.
#[test]
fn objects_and_exports_live_in_a_bucket() {
    let Some(s3) = Service::s3() else { return };
    let sandbox = s3.serve(Sandbox::with_pipeline(PIPELINE));
    sandbox.expect("echo 1 > seed; stagelog run small; stagelog store s3://lab/a", 0, "uploaded 2 objects");
    sandbox.ok("stagelog run");
    assert!(
        sandbox.ok(&format!("{CURL} -I {}", url_of(&sandbox, "a", "big"))).contains("-3\""),
        "it went in 3 parts"
    );
    sandbox.ok(&format!("{NO_CACHE}; rm big small; stagelog restore"));
    sandbox.ok(&format!("{NO_CACHE}; stagelog diff $(sha256sum small | head -c 12) small"));
    assert_eq!(sandbox.ok("stagelog show big --stdout"), "[secret AWS_SECRET_ACCESS_KEY]\n");

    every_read_is_checked(&sandbox);
    broken_transfers_are_taken_up_again(&sandbox);
    mistakes_are_named(&sandbox);
    the_cache_and_gc_drop_only_what_they_may(&sandbox);
    a_restored_copy_drops_nothing_unless_it_takes_over(&sandbox);
    an_export_is_audited_from_there(&sandbox, &s3.serve(Sandbox::new()));
    a_server_keeps_its_clients_objects_there(&s3.serve(host()));
    the_run_cache_takes_outputs_from_there(&s3.serve(Sandbox::new()));
}

fn the_run_cache_takes_outputs_from_there(sandbox: &Sandbox) {
    sandbox.write("stagelog.toml", "stage.a = { run = 'echo {{n}} > a', params = ['n'], out = 'a' }");
    sandbox.ok("echo 'n: 1' > params.yaml; stagelog init; stagelog store s3://lab/reuse; stagelog run");
    sandbox.ok(&format!("stagelog run --set n=2; {NO_CACHE}"));
    assert_eq!(sandbox.outcomes("", 0), "a:reused");
    assert_eq!(sandbox.read("a"), "1\n");
}

fn every_read_is_checked(sandbox: &Sandbox) {
    let spoil = format!("{CURL} -X PUT -d 22 {}", url_of(sandbox, "a", "seed"));
    sandbox.ok(&format!("stagelog replay small; {spoil}"));
    sandbox.expect("stagelog verify --objects", 4, "in s3://lab/a does not match its digest");
    sandbox.expect("stagelog repair --objects; stagelog verify --objects", 0, "from the cache");
    sandbox.expect(&format!("{spoil}; {NO_CACHE}; stagelog replay small"), 4, "does not match its digest");
    sandbox.expect("stagelog repair --objects; stagelog verify --objects", 0, "/seed");
    // A damaged copy in the cache is only fetched again.
    sandbox.ok("chmod -R u+w .stagelog/objects; for f in .stagelog/objects/*/*; do printf X | dd of=$f conv=notrunc; done");
    assert_eq!(sandbox.verdicts("small", 0), "small:identical");
}

/// Through a proxy that drops its first connection, and the next two after a megabyte.
fn broken_transfers_are_taken_up_again(sandbox: &Sandbox) {
    static CONNECTIONS: AtomicU32 = AtomicU32::new(0);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = sandbox.ok("printf ${AWS_ENDPOINT_URL#http://}");
    let through = format!("AWS_ENDPOINT_URL=http://{}", proxy.local_addr().unwrap());
    std::thread::spawn(move || {
        for client in proxy.incoming().flatten() {
            let most_bytes = *[0, 1 << 20, 1 << 20]
                .get(CONNECTIONS.fetch_add(1, Ordering::SeqCst) as usize)
                .unwrap_or(&u64::MAX);
            let server = TcpStream::connect(&server).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let from = from.try_clone().unwrap();
                let mut to = to.try_clone().unwrap();
                std::thread::spawn(move || {
                    io::copy(&mut from.take(most_bytes), &mut to).and(to.shutdown(Shutdown::Both))
                });
            }
        }
    });
    sandbox.ok(&format!("{NO_CACHE}; mv big was; {through} stagelog restore big; cmp big was"));
    assert!(CONNECTIONS.swap(0, Ordering::SeqCst) > 3);
    sandbox.ok(&format!("{through} stagelog record up --out up -- sh -c 'cat big seed > up'; stagelog verify --objects; stagelog retire up"));
    assert!(CONNECTIONS.load(Ordering::SeqCst) > 3);
}

fn mistakes_are_named(sandbox: &Sandbox) {
    sandbox.ok("stagelog init --ledger ../other; env -u AWS_ACCESS_KEY_ID stagelog verify");
    for (command, code, expected) in [
        ("env -u AWS_ACCESS_KEY_ID stagelog verify --objects", 3, "there are no credentials"),
        ("AWS_SECRET_ACCESS_KEY=mistaken stagelog run --force small", 3, "SignatureDoesNotMatch"),
        ("AWS_ENDPOINT_URL=localhost:1 stagelog store s3://lab/a", 2, "AWS_ENDPOINT_URL"),
        ("stagelog store s3://user:password@lab/a", 2, "s3://BUCKET/PREFIX"),
        ("stagelog store s3://lab/b", 2, "copy all that is there"),
        ("stagelog store s3://lab/a --ledger ../other", 2, "not this ledger's"),
        ("stagelog export s3://lab/a", 2, "holds the objects of a ledger"),
        ("stagelog verify s3://lab/nothing", 2, "there is no export"),
    ] {
        sandbox.run(&format!("{NO_CACHE}; {command}")).exits(code).says(expected);
    }
}

fn the_cache_and_gc_drop_only_what_they_may(sandbox: &Sandbox) {
    let old = url_of(sandbox, "a", "small");
    sandbox.ok(
        "stagelog store s3://lab/a --cache 1MB; rm big; stagelog restore big; mkdir -p .stagelog/objects/00",
    );
    let stray = format!(".stagelog/objects/00/{}", "0".repeat(62));
    sandbox.ok(&format!(
        "head -c 2000000 big > {stray}; find .stagelog/objects .stagelog/tmp -exec touch -d -1hour {{}} +"
    ));
    sandbox.ok("echo 2 > seed; stagelog run");
    assert_eq!(
        sandbox.ok("find .stagelog/objects -size +1000k").trim(),
        stray,
        "the bucket does not have that one"
    );
    sandbox.ok(&format!(
        "{CURL} -I {old}; stagelog gc --keep-runs 1 --keep-within 0; stagelog verify --objects"
    ));
    sandbox.run(&format!("{CURL} -I {old}")).exits(22);
}

fn a_restored_copy_drops_nothing_unless_it_takes_over(sandbox: &Sandbox) {
    let copy = "export STAGELOG_LEDGER=../drill/.stagelog; stagelog";
    sandbox.ok(&format!("stagelog export ../backup --objects none; key=$(stagelog key show); {copy} import ../backup --trust $key"));
    sandbox.expect(
        &format!("{copy} store s3://lab/a; stagelog verify --objects"),
        0,
        "belongs to another copy",
    );
    sandbox.expect(&format!("{copy} gc"), 3, "--take-over");
    sandbox.ok(&format!("{copy} store s3://lab/a --take-over; stagelog gc"));
    sandbox.expect("stagelog gc", 3, "another copy");
    sandbox.ok("stagelog store s3://lab/a --take-over; stagelog gc");

    let listing = "find ../drill -printf '%p %T@\\n'";
    let before = sandbox.ok(listing);
    sandbox.ok("stagelog replay small --from ../drill --trust $(stagelog key show) --verdicts ../verdicts");
    assert_eq!(sandbox.ok(listing), before);
}

fn an_export_is_audited_from_there(sandbox: &Sandbox, auditor: &Sandbox) {
    let trust = format!("--trust {}", sandbox.ok("stagelog key show").trim());
    sandbox.ok("stagelog export s3://lab/site");
    let checkpoint = sandbox.ok(&format!("{CURL} -I $AWS_ENDPOINT_URL/lab/site/checkpoint"));
    assert!(
        checkpoint.contains("text/plain; charset=utf-8") && checkpoint.contains("no-cache"),
        "{checkpoint}"
    );
    for file in ["seed", "big"] {
        sandbox.expect(
            &format!("{CURL} -I {}", url_of(sandbox, "site", file)),
            0,
            "application/octet-stream",
        );
    }
    auditor.ok(&format!("stagelog verify s3://lab/site {trust} --objects --keep seen"));
    sandbox.expect(
        "stagelog record more -- true; stagelog retire more; stagelog export s3://lab/site/",
        0,
        "(3 new) and",
    );
    auditor.expect(&format!("stagelog verify s3://lab/site {trust} --since seen"), 0, "the 3 events since");
    let replay = format!("--from s3://lab/site {trust} --allow-commands");
    assert_eq!(auditor.verdicts(&replay, 0), "big:identical small:identical");
    auditor.ok(&format!("stagelog import s3://lab/site {trust}; stagelog restore small; grep 2 small"));
    sandbox.expect("stagelog export s3://lab/site --ledger ../other", 4, "does not extend");
    sandbox.ok(&format!("{CURL} -X PUT -d 33 {}", url_of(sandbox, "site", "seed")));
    auditor.expect(&format!("stagelog replay {replay}"), 4, "does not match its digest");
}

fn a_server_keeps_its_clients_objects_there(host: &Sandbox) {
    let running = host.start("stagelog record slow -- sh -c 'touch ../began; exec sleep 100'");
    host.await_file("../began");
    host.expect("stagelog store s3://lab/served", 3, "a stage is running");
    running.signal(rustix::process::Signal::TERM);
    running.wait();
    host.ok("stagelog store s3://lab/served");
    host.expect(
        &format!("AWS_SECRET_ACCESS_KEY=mistaken stagelog serve {ANY_PORT}"),
        3,
        "SignatureDoesNotMatch",
    );
    let (_server, url) = serve(host, ANY_PORT);
    let [writer, reader] = ["writer", "reader"].map(|name| operator(host, name));
    writer.ok(&format!("stagelog record a --ledger {url} --out a -- sh -c 'echo far > a'"));
    host.ok(NO_CACHE);
    assert_eq!(reader.ok(&format!("stagelog restore --ledger {url} > /dev/null; cat a")), "far\n");
}

/// Serves a folder as AWS serves the bucket `lab` to a reader: with no right to list, every absent file gets a 403.
/// If the folder has a file `may-list`, a 403 means what it says, and only `objects` is refused. Returns the endpoint.
fn bucket_for_a_reader(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // A client that hangs up is no failure of the server.
            let _ = answer_a_reader(client, &folder);
        }
    });
    endpoint
}

fn answer_a_reader(mut client: TcpStream, folder: &Path) -> io::Result<()> {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let request = head.first().map_or("", String::as_str);
    let name = request.split(' ').nth(1).unwrap_or_default().trim_start_matches("/lab/");

    let may_list = folder.join("may-list").exists();
    let is_forbidden = may_list && name.contains("objects/");
    let (status, body) = match std::fs::read(folder.join(name)) {
        Ok(bytes) if !is_forbidden => ("200 OK", bytes),
        _ if may_list && name.contains("list-type") => ("200 OK", b"<ListBucketResult/>".to_vec()),
        _ => ("403 Forbidden", b"<Error><Code>AccessDenied</Code></Error>".to_vec()),
    };
    let fields = "Connection: close\r\nETag: \"1\"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT";
    write!(client, "HTTP/1.1 {status}\r\n{fields}\r\nContent-Length: {}\r\n\r\n", body.len())?;
    if request.starts_with("GET") { client.write_all(&body) } else { Ok(()) }
}

#[test]
fn a_403_means_an_absent_file_only_to_a_reader_who_may_not_list() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a --out a -- sh -c 'echo 1 > a'; stagelog export ../lab/site");
    let endpoint = bucket_for_a_reader(sandbox.path("../lab"));
    let verify = format!(
        "AWS_ENDPOINT_URL={endpoint} AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b stagelog verify --objects"
    );
    sandbox.ok(&format!("{verify} s3://lab/site"));
    sandbox.expect(&format!("{verify} s3://lab/elsewhere"), 3, "s3:ListBucket");

    sandbox.expect(&format!("touch ../lab/may-list; {verify} s3://lab/site"), 3, "AccessDenied");
    sandbox.ok("rm -rf ../lab/may-list ../lab/site/objects/*");
    sandbox.expect(&format!("{verify} s3://lab/site"), 3, "is not in the store").says("may not be listed");
}
