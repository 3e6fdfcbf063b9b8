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

# Makes .tools/NAME, unless it has these packages already: `virtualenv NAME REQUIREMENTS_FILE`.
virtualenv() {
    need python3 python3-venv
    cmp -s "$2" "$tools/$1/requirements.txt" && return
    python3 -m venv "$tools/$1"
    "$tools/$1/bin/pip" install --quiet --disable-pip-version-check -r "$2"
    cp "$2" "$tools/$1/requirements.txt"
}

# ONNX Runtime, and the independent checkers that the tests hold stagelog against.
python_tools() {
    virtualenv venv tests/requirements.txt
}

# The real models of examples/inference. Without them, the tests that use them say so.
test_models() {
    HF_HOME="$tools/huggingface" "$tools/venv/bin/python" examples/inference/fetch_models.py "$tools/models" ||
        echo "warning: the example's models could not be fetched" >&2
}

conda_program() {
    command -v micromamba || command -v mamba || command -v conda
}

# Installs packages of conda-forge: `conda_forge PREFIX PACKAGE…`.
conda_forge() {
    local conda
    conda=$(conda_program) || { echo "error: $2 comes from conda-forge; install micromamba" >&2 && exit 3; }
    CONDA_PKGS_DIRS="$tools/conda/pkgs" MAMBA_ROOT_PREFIX="$tools/conda" CONDA_REGISTER_ENVS=false HOME="$tools/conda" \
        "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# The S3 server of the tests. With no conda, those that use it say so.
s3_tools() {
    [[ -x $tools/seaweedfs/bin/weed ]] || ! conda_program >/dev/null || conda_forge "$tools/seaweedfs" seaweedfs=4.18
}

# PyPI's torch, in a virtualenv. It has CUDA, and takes several gigabytes.
pypi_torch() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check torch==2.11.0 numpy
    "$1/bin/python" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])'
}

# PyTorch and its libtorch, in .tools/torch. conda-forge's build for CPUs is far smaller than PyPI's.
torch_tools() {
    need c++ build-essential
    local prefix="$tools/torch"
    if [[ ! -s $prefix/libtorch ]]; then
        rm -rf "$prefix"
        if conda_program >/dev/null; then
            conda_forge "$prefix" 'pytorch=2.10.0=cpu_generic*' python=3.11 numpy
            LIBTORCH=$prefix
        else
            LIBTORCH=$(pypi_torch "$prefix")
        fi
        echo "$LIBTORCH" >"$prefix/libtorch"
    fi
    LIBTORCH=$(<"$prefix/libtorch")
    export LIBTORCH
}

# Hugging Face's `Trainer`, beside that PyTorch.
trainer_tools() {
    cmp -s tests/steps/requirements.txt "$tools/torch/requirements.txt" && return
    "$tools/torch/bin/python" -m pip install --quiet --disable-pip-version-check -r tests/steps/requirements.txt
    cp tests/steps/requirements.txt "$tools/torch/requirements.txt"
}
