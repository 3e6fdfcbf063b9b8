//! The tests' own tools. If one of these could not fail, neither could the tests that use it.

use crate::sandbox::{Sandbox, negates_a_command};

#[test]
fn fails_stops_a_script_unless_the_command_exits_with_that_code() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "hunter2");
    assert_eq!(sandbox.ok("fails 1 grep -q other file; echo went on"), "went on\n");

    // The text is found in the first script. In the second, grep cannot even look for it.
    for script in ["fails 1 grep -q hunter2 file; echo went on", "fails 1 grep -q other absent; echo went on"]
    {
        assert_eq!(sandbox.run(script).exits(1).stdout, "");
    }
}

#[test]
fn a_negation_that_the_shell_would_ignore_is_noticed() {
    for script in
        ["! grep a b; true", "true; ! false", "true\n  ! false", "true && ! false", "do ! false; done"]
    {
        assert!(negates_a_command(script), "{script}");
    }
    for script in ["test ! -e a", "find . ! -name a", "while ! test -e a; do :; done", "echo '!a'"] {
        assert!(!negates_a_command(script), "{script}");
    }
}
