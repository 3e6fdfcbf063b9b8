//! One ledger behind `serve`, and operators who have only its URL.

use std::{
    io::{Read as _, Write as _},
    net::TcpStream,
};

use reqwest::{Method, blocking::Client};
use rustix::process::Signal;
use serde_json::Value;

use crate::sandbox::{JOURNAL, Running, Sandbox, until};

pub const NOTE: &str = r#"echo '{"kind":"x.note","body":1}' | stagelog append"#;
pub const ANY_PORT: &str = "--listen 127.0.0.1:0";

/// Its server signs with a key that has only the role log.
pub fn host() -> Sandbox {
    let host = Sandbox::new();
    host.ok("stagelog init > founder.key; stagelog key add $(stagelog key new --key ../log.pem) --role log");
    host
}

pub fn serve(host: &Sandbox, flags: &str) -> (Running, String) {
    host.write("../url", "");
    let server = host.start(&format!("stagelog serve --key ../log.pem {flags} > ../url 2>> ../errors"));
    until("the server", || host.read("../url").ends_with('\n'));
    (server, host.read("../url").trim().to_owned())
}

fn at_the_same_place(host: &Sandbox, url: &str) -> Running {
    serve(host, &format!("--listen {}", url.trim_start_matches("http://"))).0
}

pub fn operator(host: &Sandbox, name: &str) -> Sandbox {
    let operator = Sandbox::new();
    host.ok(&format!("stagelog key add {} --name {name}", operator.ok("stagelog key new").trim()));
    operator
}

fn ask(method: Method, url: &str, body: impl Into<Vec<u8>>) -> (u16, String) {
    let response =
        Client::builder().no_proxy().build().unwrap().request(method, url).body(body.into()).send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

/// What the server answers to these bytes.
fn raw(url: &str, request: &str) -> String {
    let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    let mut answer = String::new();
    stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut answer)).unwrap();
    answer
}

#[test]
fn operators_run_through_it_and_share_its_objects_and_an_auditor_reads_it_as_an_export() {
    let host = host();
    let (_server, url) = serve(&host, ANY_PORT);
    let first = operator(&host, "first");
    let second = operator(&host, "second");
    let at = format!("export STAGELOG_LEDGER={url};");
    first.write(
        "stagelog.toml",
        r#"stage.a = { run = "mkdir out; cp seed out/a; echo made", in = "seed", out = "out" }"#,
    );
    first.write("long", format!(r#"{{"kind":"x.long","body":"{}"}}"#, "x".repeat(61_000)));
    first.expect(
        &format!("{at} echo 1 > seed; stagelog run; stagelog append long; stagelog run"),
        0,
        "up-to-date a",
    );
    assert!(!first.has(".stagelog"));

    assert_eq!(
        second.ok(&format!("{at} stagelog show a --stdout; stagelog restore > /dev/null; cat out/a")),
        "made\n1\n"
    );
    second.ok(&format!("{at} cd out; touch ../stagelog.toml; stagelog record b --out ../b -- cp a ../b; stagelog verify --objects"));
    assert_eq!(host.last("stage.finished")["outputs"][0]["path"], "b");
    first.expect(&format!("{at} stagelog status"), 0, " b");
    assert_eq!(first.events(&format!("--ledger {url}")), host.events(""));
    Sandbox::new().expect(
        &format!("{at} stagelog key new; stagelog record c -- true"),
        125,
        "has not admitted",
    );
    for command in ["gc", "repair", "init", "serve"] {
        first.run(&format!("{at} stagelog {command}")).exits(2);
    }
    for command in ["gc", "serve"] {
        host.expect(&format!("stagelog {command}"), 3, "a server or gc is at work");
    }

    host.ok(&format!(
        "seq 600 | sed 's/.*/{{\"kind\":\"x.n\",\"body\":&}}/' | stagelog append --ledger {url}"
    ));
    host.ok(&format!("stagelog verify --objects; stagelog verify {url} --trust founder.key --objects"));
    assert_eq!(
        host.verdicts(&format!("--from {url} --trust founder.key --allow-commands"), 0),
        "a:identical b:identical"
    );
    assert_eq!(host.read("../errors"), "");
}

#[test]
fn a_client_compares_a_file_that_only_the_server_has_by_its_digest() {
    let host = host();
    host.ok("stagelog record a --out a.csv -- sh -c 'printf \"x,y\n1,2\n\" > a.csv; echo done'");
    let digest = host.last("stage.finished")["outputs"][0]["digest"].take();
    let (_server, url) = serve(&host, ANY_PORT);
    let client = Sandbox::new();
    // Only the recorded name says that these are tables.
    client.write("mine", "x,y\n1,3\n");
    client.expect(&format!("stagelog diff {:.12} mine --ledger {url}", digest.as_str().unwrap()), 1, "row");
    // A log is no input and no output.
    client.ok(&format!("echo done > log; stagelog diff $(sha256sum log | head -c 8) log --ledger {url}"));
}

#[test]
fn a_client_is_told_that_a_lost_object_is_mended_on_the_servers_host() {
    let host = host();
    host.ok("stagelog record a --out o -- sh -c 'echo 1 > o'; rm -rf .stagelog/objects/*");
    let (_server, url) = serve(&host, ANY_PORT);
    let hint = "hint: on the server's host, `stagelog repair --objects`";
    Sandbox::new().expect(&format!("stagelog restore a --into copy --ledger {url}"), 3, hint);
}

#[test]
fn a_busy_server_that_is_asked_to_stop_leaves_its_index_fit_for_the_next() {
    let host = host();
    let index = || host.ok("stagelog status > /dev/null; stat --format '%i %w' .stagelog/log");
    let before = index();
    for signal in [Signal::TERM, Signal::INT] {
        let (server, url) = serve(&host, ANY_PORT);
        host.ok(&format!("{NOTE} --ledger {url}"));
        server.signal(signal);
        server.wait().exits(-1);
        assert_eq!(index(), before);
    }
    host.expect("stagelog verify", 0, "4 events");
    host.ok("rm -r .stagelog/index");
    assert_ne!(index(), before);
}

#[test]
fn each_event_is_there_once_though_the_server_is_killed_again_and_again() {
    let host = host();
    let operators = ["a", "b", "c"].map(|name| operator(&host, name));
    let (mut server, url) = serve(&host, ANY_PORT);
    // One process each: only one that has had an answer waits for the server.
    let stages: String = (0..12).map(|number| format!("stage.NAME{number}.run = 'true'\n")).collect();
    let start = |(operator, name): (&Sandbox, &str)| {
        operator.write(
            &format!("{name}.toml"),
            format!("stage.{name}.run = 'touch began'\n{}", stages.replace("NAME", name)),
        );
        let running = operator.start(&format!("stagelog run -f {name}.toml --jobs 2 --ledger {url}"));
        operator.await_file("began");
        running
    };
    let running: Vec<_> = operators.iter().zip(["a", "b", "c"]).map(start).collect();
    let finished = || host.read(JOURNAL).matches(r#""kind":"stage.finished""#).count();
    let mut kills = 0;
    while let before @ ..39 = finished() {
        drop(server);
        server = at_the_same_place(&host, &url);
        kills += 1;
        until("another stage", || finished() > before);
    }
    for running in running {
        running.wait().exits(0);
    }
    assert!(kills > 1);
    assert_eq!(
        ["started", "finished"].map(|kind| host.events(&format!("--kind stage.{kind}")).len()),
        [39; 2]
    );
    host.ok("stagelog verify --objects --trust founder.key");
}

#[test]
fn a_parcel_is_stored_once_and_only_if_it_is_signed_in_role_and_in_order() {
    let host = host();
    host.ok("stagelog key add $(stagelog key new --key ../noor.pem) --name noor");
    let elsewhere = host.copy();
    elsewhere.ok("stagelog record a --key ../noor.pem --log-key ../log.pem -- true");
    let (_server, url) = serve(&host, ANY_PORT);
    let lines = elsewhere.lines().split_off(3);
    let post = |body: &str| ask(Method::POST, &format!("{url}/v1/events"), body);

    assert_eq!(
        [
            post(&lines[1]).0,
            post(&lines[0].replace("true", "trve").replace(":trve", ":true")).0,
            post("{}").0,
            post("").0
        ],
        [422, 422, 400, 400]
    );
    let receipt = |body: &str| serde_json::from_str::<Value>(&post(body).1).unwrap();
    assert_eq!(receipt(&lines[0])["indices"], serde_json::json!([3]));
    for appended in [1, 0] {
        let receipt = receipt(&lines.concat());
        assert!(
            receipt["indices"] == serde_json::json!([3, 4]) && receipt["appended"] == appended,
            "{receipt}"
        );
        assert_eq!(receipt["checkpoint"], host.read(".stagelog/checkpoint"));
    }

    elsewhere.ok(&format!("{NOTE} --key ../noor.pem --log-key ../log.pem"));
    host.ok("stagelog key revoke noor");
    let (status, answer) = post(&elsewhere.lines().pop().unwrap());
    assert!(status == 422 && host.lines().len() == 6, "{answer}");
    let object = format!("{url}/objects/00/{}", "0".repeat(62));
    assert_eq!([ask(Method::PUT, &object, "other").0, ask(Method::GET, &object, "").0], [422, 404]);
}

#[test]
fn a_client_refuses_a_server_that_was_rolled_back_or_has_forked() {
    let host = host();
    let (client, twin, (server, url)) = (operator(&host, "a"), host.copy(), serve(&host, ANY_PORT));
    client.ok(&format!("{NOTE} --ledger {url}"));
    drop(server);
    client.expect(&format!("stagelog log --ledger {url}"), 3, "cannot reach");

    let server = at_the_same_place(&twin, &url);
    for grow in ["true", NOTE, NOTE] {
        twin.ok(grow);
        client.expect(
            &format!("{NOTE} --ledger {url}"),
            4,
            "does not extend the one that this host last saw",
        );
    }
    assert_eq!(client.ok("find ~ -name refused.checkpoint | wc -l"), "3\n");
    drop(server);
    let restored = Sandbox::new();
    restored.ok(&format!(
        "cp -R {}/home/.local/state/stagelog/* .stagelog; cp {} ..",
        client.root().display(),
        host.path("../log.pem").display()
    ));
    let _server = at_the_same_place(&restored, &url);
    client.ok(&format!("{NOTE} --ledger {url}; stagelog verify --ledger {url}"));
}

#[test]
fn beyond_loopback_it_needs_a_token_and_tls_and_with_them_it_serves() {
    let host = host();
    host.expect("stagelog serve --listen 0.0.0.0:0 --no-tls", 2, "needs a token");
    host.expect("echo short > token; stagelog serve --token-file token", 2, "at least 16");
    host.expect(
        "openssl rand -hex 32 > token; stagelog serve --listen 0.0.0.0:0 --token-file token",
        2,
        "needs TLS",
    );
    host.ok("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout tls.pem -out chain.pem");
    let (_server, url) =
        serve(&host, &format!("{ANY_PORT} --token-file token --tls-cert chain.pem --tls-key tls.pem"));
    let append =
        |token: &str| format!("export SSL_CERT_FILE=chain.pem STAGELOG_TOKEN={token}; {NOTE} --ledger {url}");
    host.expect(&append("wrong"), 3, "set STAGELOG_TOKEN");
    host.expect(&append("$(cat token)"), 0, "appended 1 event");
    host.ok(&format!(
        "{}; stagelog record a --ledger {url} -- env; fails 1 grep -rqf token .stagelog ~",
        append("$(cat token)")
    ));
    host.expect(&format!("STAGELOG_TOKEN=$(cat token) stagelog log --ledger {url}"), 3, "certificate");
}

#[test]
fn every_described_path_answers_and_each_limit_refuses_clearly() {
    let host = host();
    let digest = host.ok("stagelog record a --out a -- sh -c 'echo 1 > a'; sha256sum a");
    let (server, url) = serve(&host, &format!("{ANY_PORT} --largest-object 1MiB"));
    let get = |path: &str| ask(Method::GET, &format!("{url}{path}"), "");
    let description: Value = serde_json::from_str(&get("/openapi.json").1).unwrap();
    for path in description["paths"].as_object().unwrap().keys() {
        let path = path.replace("{path}", "0/000.p/4").replace("{name}", "stages");
        assert_eq!(
            get(&path.replace("{folder}", &digest[..2]).replace("{rest}", &digest[2..64])).0,
            200,
            "{path}"
        );
    }
    assert!(
        get("/metrics").1.contains("\nstagelog_log_events 4\n")
            && get("/v1/projections/stages").1.contains(&digest[..64])
    );
    assert_eq!(
        ["/tile/0/000.p/5", "/objects/../checkpoint0", "/v1/projections/none"].map(|path| get(path).0),
        [404; 3]
    );

    let head = |line: &str, fields: &str| {
        raw(&url, &format!("{line} HTTP/1.1\r\nConnection: close\r\n{fields}\r\n\r\n"))
    };
    assert!(head("GET /checkpoint", "Host: elsewhere.example").starts_with("HTTP/1.1 403"));
    assert!(
        head("POST /v1/events", "Host: localhost\r\nContent-Length: 135000000")
            .contains("more than the 134217728 of a parcel")
    );
    let put = format!("PUT /objects/00/{}", "0".repeat(62));
    assert!(head(&put, "Host: localhost\r\nContent-Length: 2000000").contains("--largest-object"));
    assert!(head(&put, "Host: localhost\r\nContent-Length: 5").contains("came too slowly"));
    host.expect(
        &format!("stagelog record big --ledger {url} --out big -- truncate -s 20M big"),
        125,
        "--largest-object",
    );
    drop(server);

    let (_server, url) = serve(&host, &format!("{ANY_PORT} --rate 2"));
    until("a refusal for the rate", || {
        raw(&url, "GET /metrics HTTP/1.0\r\n\r\n").contains("2 requests a second")
    });
    host.ok(&format!("{NOTE} --ledger {url}; stagelog key rotate --key ../log.pem ../new.pem"));
    until("a server that cannot sign", || ask(Method::GET, &format!("{url}/health"), "").0 == 503);
}

#[test]
fn overload_is_turned_away_until_there_is_room_and_a_client_waits_for_that() {
    let host = host();
    let (_server, url) = serve(&host, ANY_PORT);
    let path = format!("/objects/00/{}", "0".repeat(62));
    let stall = || {
        let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
        write!(stream, "PUT {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5\r\n\r\n")
            .map(|()| stream)
            .unwrap()
    };
    let mut stalled = Vec::new();
    until("a refusal", || {
        stalled.push(stall());
        ask(Method::PUT, &format!("{url}{path}"), "other").0 == 503
    });
    assert!(stalled.len() >= 64);
    let deferred = || {
        let metrics = ask(Method::GET, &format!("{url}/metrics"), "").1;
        metrics.lines().find(|line| !line.starts_with('#') && line.contains("deferred")).unwrap().to_owned()
    };
    let before = deferred();
    let client = host.start(&format!("stagelog record a --ledger {url} --out a -- sh -c 'echo 1 > a'"));
    until("the client's upload", || deferred() != before);
    drop(stalled);
    client.wait().exits(0);
    host.expect("stagelog verify --objects", 0, "4 events");
}
