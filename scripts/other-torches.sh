# shellcheck shell=bash
# Sourced after toolchain.sh. Installs other builds of PyTorch into .tools, to hold exact arithmetic against them.
: "${tools:?}"

# PyPI's newest torch, which has MKL, in .tools/torch-pypi. It takes several gigabytes.
newest_torch() {
    [[ -e $tools/torch-pypi/ready ]] && return
    need python3 python3-venv
    python3 -m venv "$tools/torch-pypi"
    "$tools/torch-pypi/bin/pip" install --quiet --disable-pip-version-check torch numpy -r tests/steps/requirements.txt
    touch "$tools/torch-pypi/ready"
}

# Unpacks Debian's packages for an architecture, with no root: `debian_packages FOLDER ARCHITECTURE PACKAGE…`.
debian_packages() {
    local apt="$1/apt"
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    touch "$apt/status"
    local options=(--quiet=2 -o "APT::Architecture=$2" -o "APT::Architectures=$2" -o "Dir::State=$apt"
        -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)")
    apt-get "${options[@]}" update
    (cd "$apt/archives" && apt-get "${options[@]}" download "${@:3}")
    for package in "$apt"/archives/*.deb; do
        dpkg -x "$package" "$1"
    done
    rm -r "$apt"
}

# Python 3.11 and PyPI's torch for aarch64, which .tools/torch-aarch64/bin/python runs under qemu. This needs Debian 12.
aarch64_torch() {
    local prefix="$tools/torch-aarch64"
    [[ -x $prefix/bin/python ]] && return
    need apt-get apt
    debian_packages "$prefix/qemu" "$(dpkg --print-architecture)" qemu-user-static
    debian_packages "$prefix/root" arm64 python3.11-minimal libpython3.11-{minimal,stdlib} libc6 libgcc-s1 libstdc++6 libgomp1 \
        zlib1g libexpat1 libssl3 libffi8 libbz2-1.0 liblzma5 libsqlite3-0 libuuid1 libcrypt1

    local python="$tools/torch/bin/python" packages="$prefix/root/usr/lib/python3/dist-packages"
    "$python" -m pip install --quiet --disable-pip-version-check --target "$packages" --only-binary :all: --no-compile \
        --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps \
        torch==2.10.0 accelerate==1.16.0
    "$python" -m pip install --quiet --disable-pip-version-check --target "$packages" --only-binary :all: --no-compile \
        --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        "$(grep ^transformers tests/steps/requirements.txt)" sympy networkx jinja2 psutil setuptools
    # Bytecode is the same on both architectures, and the emulator would take minutes to compile it.
    "$python" -m compileall -qq -j 0 "$prefix/root/usr/lib" || true

    mkdir -p "$prefix/bin"
    cat >"$prefix/bin/python" <<'SCRIPT'
#!/bin/sh
prefix=$(dirname "$(dirname "$0")")
unset OPENBLAS_CORETYPE
# Older cores lack instructions that torch uses, and qemu is slow at the vectors of newer ones.
exec "$prefix"/qemu/usr/bin/qemu-aarch64-static -cpu neoverse-n1 -L "$prefix/root" "$prefix/root/usr/bin/python3.11" "$@"
SCRIPT
    chmod +x "$prefix/bin/python"
}
