# Sourced by the scripts beside it. Leaves them in the checkout, with a scratch folder.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Compile only the modules that get imported, and each once: the tests start many processes.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE

# quietly COMMAND...: shows the output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || { echo "$output" >&2; return 1; }
}

debian_install() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    quietly apt-get update
    DEBIAN_FRONTEND=noninteractive quietly apt-get install --yes --no-install-recommends "$@"
}

# conda_create PREFIX ARGUMENT...
conda_create() {
    quietly micromamba create --yes --channel conda-forge --prefix "$@"
}

# side_by_side FIRST SECOND: runs two functions at once, and prints their output in turn.
side_by_side() {
    local status=0 first second
    "$1" >"$scratch/$1.log" 2>&1 &
    first=$!
    "$2" >"$scratch/$2.log" 2>&1 &
    second=$!
    wait "$first" || status=1
    wait "$second" || status=1
    cat "$scratch/$1.log" "$scratch/$2.log"
    return "$status"
}

# cross_compile PACKAGE SUFFIX COMPILER...: builds both extensions into a copy of the package.
cross_compile() {
    local flags=(-shared -O2 -Wall -Wextra -Werror -Iinclude) core
    mapfile -t core < <(find dlpack_bridge/_native -name '*.c')
    mkdir -p "$1/conformance"
    "$3" "${core[@]}" "${@:4}" "${flags[@]}" -o "$1/_core$2"
    "$3" dlpack_bridge/conformance/*.c "${@:4}" "${flags[@]}" -o "$1/conformance/_probe$2"
}
