//! A server and three operators, each in a container of its own, on a network that fails them.

use std::collections::BTreeMap;

use crate::{
    docker::Base,
    sandbox::{Sandbox, until},
};

const OPERATORS: [&str; 3] = ["ada", "noor", "wei"];
/// Until it is told to stop, each records stages, and lists those that were acknowledged.
const WORK: &str = r#"
n=0
until [ -e /project/stop ]; do
    n=$((n + 1))
    until stagelog record $1-$n --out $n -- sh -c "echo $1 $n > $n"; do
        # It found no server at its start, and so did nothing. A spool needs none.
        stagelog record $1-$n --spool ../spool --out $n -- sh -c "echo $1 $n > $n" && break
    done
    echo $1-$n >> ../done
done
if [ -d ../spool ]; then stagelog push ../spool; fi
"#;

struct Network<'a>(&'a Sandbox, String);

impl Drop for Network<'_> {
    fn drop(&mut self) {
        self.0.run(&format!(
            "docker rm -f $(docker ps -aq --filter label=test={0}); docker network rm {0}",
            self.1
        ));
    }
}

#[test]
fn each_event_arrives_once_while_the_server_is_killed_and_an_operator_is_cut_off() {
    let Some(base) = Base::import() else { return };
    let sandbox = Sandbox::new();
    let net = &base.tag;
    let _network = Network(&sandbox, net.clone());
    sandbox.write("work", WORK);
    sandbox.ok(&format!(
        "docker network create --internal {net}; echo 0123456789abcdef-token > token; mkdir server; cd server
        stagelog init > ../founder.key; stagelog key add $(stagelog key new --key key.pem) --role log"
    ));
    let start = |name: &str, command: &str| {
        sandbox.ok(&format!(
            "docker run -d --name {net}-{name} --network {net} --network-alias {name} --user $(id -u) -w /project/{name}/work \
            -v $PWD:/project -v $(command -v stagelog):/bin/stagelog:ro -v $(ldd /bin/sh | sed -n 's|.*=> \\(.*\\)/libc.so.*|\\1|p'):/libs:ro \
            -e LD_LIBRARY_PATH=/libs -e HOME=/project/{name} -e STAGELOG_KEY=/project/{name}/key.pem -e STAGELOG_TOKEN=$(cat token) {net} {command}"
        ))
    };
    sandbox.ok("mkdir server/work");
    start("server", "stagelog serve --listen 0.0.0.0:7379 --no-tls --token-file /project/token");
    until("the server", || sandbox.ok(&format!("docker logs {net}-server")).contains("http"));
    for name in OPERATORS {
        sandbox.ok(&format!(
            "mkdir -p {name}/work; touch {name}/done; cd server; stagelog key add $(stagelog key new --key ../{name}/key.pem) --name {name}"
        ));
        start(name, &format!("sh -ec 'export STAGELOG_LEDGER=http://server:7379; . /project/work' - {name}"));
    }

    let done = |name: &str| sandbox.read(&format!("{name}/done")).lines().count();
    let advance = |names: &[&str]| {
        let before: Vec<_> = names.iter().map(|name| done(name)).collect();
        until("more stages", || names.iter().zip(&before).all(|(name, before)| done(name) >= before + 3));
    };
    advance(&OPERATORS);
    sandbox.ok(&format!("docker kill {net}-server; sleep 2; docker start {net}-server"));
    advance(&OPERATORS);
    sandbox.ok(&format!("docker network disconnect {net} {net}-wei"));
    advance(&OPERATORS[..2]);
    sandbox.ok(&format!("docker kill {net}-server; docker start {net}-server"));
    advance(&OPERATORS[..2]);
    sandbox.ok(&format!("docker network connect {net} {net}-wei"));
    advance(&OPERATORS);
    sandbox.write("stop", "");
    for name in OPERATORS {
        assert_eq!(
            sandbox.ok(&format!("docker wait {net}-{name}")),
            "0\n",
            "{}",
            sandbox.run(&format!("docker logs {net}-{name}"))
        );
    }

    sandbox.ok("cd server; stagelog verify --objects --trust ../founder.key");
    let mut logged = BTreeMap::<_, Vec<_>>::new();
    for event in sandbox.events("--ledger server").iter().filter(|event| event["stage"].is_string()) {
        logged.entry(event["stage"].as_str().unwrap().to_owned()).or_default().push(event["kind"].clone());
    }
    let acknowledged = sandbox.ok("cat */done");
    let once = |stage: &str| (stage.to_owned(), vec!["stage.started".into(), "stage.finished".into()]);
    assert_eq!(logged, acknowledged.lines().map(once).collect());
}
