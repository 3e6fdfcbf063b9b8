//! What comes with the command: a starter, a schema, completions, man pages, and manners in a terminal.

use crate::{
    parts,
    sandbox::{Sandbox, has_python},
};

#[test]
fn the_starter_runs_and_replays_and_replaces_no_file() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init --starter; stagelog schema --pipeline | cmp - stagelog.schema.json");
    assert_eq!(sandbox.outcomes("", 0), "numbers:ran total:ran");
    assert_eq!(sandbox.verdicts("", 0), "numbers:identical total:identical");
    assert_eq!(sandbox.read("build/total.txt"), "5050\n");
    sandbox.expect("echo mine > stagelog.toml; stagelog init --starter", 0, "left as it is");
    assert_eq!(sandbox.read("stagelog.toml"), "mine\n");
}

#[test]
fn the_schema_takes_every_example_and_refuses_what_stagelog_refuses() {
    let sandbox = Sandbox::new();
    if !has_python() {
        return;
    }
    let check = "python $ORACLES/pipeline_schema.py stagelog.schema.json";
    sandbox.ok(&format!(
        "stagelog init --starter; sed -n 's/^# \\(\\[\\|[a-z]* = \\)/\\1/p' stagelog.toml > uncommented.toml
        {check} *.toml $TESTS/../examples/*/stagelog.toml $TESTS/../docs/*.md $TESTS/../docs/*/*.md"
    ));
    for mistake in [
        "stage.a = { run = 'true', outs = 'a' }",
        "stage.a = { run = 'true', out = { path = 'a', compare = 'byte' } }",
        "stage.a = { run = 'true', slurm = { cpu = 2 } }",
        "stage.a = { kind = 'lock' }",
        "stage.a = { kind = 'lock', files = 'a', run = 'true' }",
        "stage.a = { kind = 'engine', model = 'a', out = 'b', precision = 'fp8' }",
        "stages.a.run = 'true'",
    ] {
        sandbox.write("stagelog.toml", mistake);
        sandbox.run("stagelog run --dry-run").exits(2);
        sandbox.expect(&format!("{check} stagelog.toml"), 1, "stagelog.toml is refused");
    }
}

#[test]
fn bash_completes_commands_and_flags_but_none_that_is_hidden() {
    let sandbox = Sandbox::new();
    let complete = |words: &str| {
        sandbox.ok(&format!(
            r#"bash -c '. <(stagelog completions bash); COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _stagelog stagelog "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}"'"#
        ))
    };
    assert_eq!(complete("stagelog in"), "init\n");
    assert_eq!(complete("stagelog key ro"), "rotate\n");
    assert_eq!(complete("stagelog record --ti"), "--timeout\n");
    for shell in ["zsh", "fish"] {
        sandbox.expect(&format!("stagelog completions {shell}"), 0, "allow-commands");
    }
}

#[test]
fn man_shows_a_page_for_each_command() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog man man/man1");
    assert!(sandbox.has("man/man1/stagelog-key-rotate.1") && !sandbox.has("man/man1/stagelog-internal.1"));
    if parts::require("man", sandbox.run("groff --version && man --version").code == 0) {
        let page =
            sandbox.expect("man -M man stagelog-verify", 0, "EXAMPLES\n       stagelog verify --objects\n");
        assert_eq!(page.says("--trust").stderr, "");
        sandbox.expect("man -M man stagelog-record", 0, "<NAME> -- <COMMAND>");
        sandbox.expect("man -M man stagelog", 0, "EXIT CODES");
    }
}

#[test]
fn colour_is_only_for_a_terminal_that_allows_it() {
    let sandbox = Sandbox::with_pipeline("stage.a.run = 'sleep 0.3'");
    let commands = "stagelog run --force; stagelog --help; stagelog show b || true";
    let in_terminal =
        |variables: &str| sandbox.ok(&format!("TERM=xterm {variables} script -qec '{commands}' /dev/null"));
    let colour = regex::Regex::new(r"\x1b\[[\d;]*m").unwrap();
    assert!(colour.is_match(&in_terminal("")));
    assert!(!in_terminal("NO_COLOR=1").contains('\x1b'));
    assert!(!sandbox.ok(&format!("export TERM=xterm; ({commands}) 2>&1")).contains(['\x1b', '\r']));
}
