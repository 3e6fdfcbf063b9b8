# shellcheck shell=bash
# Sourced by the other scripts. Moves to the checkout, and installs what is missing into .tools.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
tools="$PWD/.tools"

need() {
    command -v "$1" >/dev/null && return
    echo "error: $1 is not installed" >&2
    echo "hint: on Debian or Ubuntu, run \`apt-get install $2\`" >&2
    exit 3
}

rust_tools() {
    need cc build-essential
    command -v cargo >/dev/null && return
    if [[ -x $HOME/.cargo/bin/cargo ]]; then
        PATH="$HOME/.cargo/bin:$PATH"
        return
    fi
    export RUSTUP_HOME="$tools/rustup" CARGO_HOME="$tools/cargo"
    PATH="$CARGO_HOME/bin:$PATH"
    command -v cargo >/dev/null && return
    need curl curl
    curl --proto =https --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path
}

# The independent checkers that the tests hold stagelog against.
python_tools() {
    need python3 python3-venv
    cmp -s tests/requirements.txt "$tools/venv/requirements.txt" && return
    python3 -m venv "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --disable-pip-version-check -r tests/requirements.txt
    cp tests/requirements.txt "$tools/venv/"
}

# The real models of examples/inference. Without them, the tests that use them say so.
test_models() {
    HF_HOME="$tools/huggingface" "$tools/venv/bin/python" examples/inference/fetch_models.py "$tools/models" ||
        echo "warning: the example's models could not be fetched" >&2
}
