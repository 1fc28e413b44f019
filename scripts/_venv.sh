# Sourced by the scripts beside it, after they set $root.

venv="$root/.venv"
lowest=

make_venv() {
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 && return
    for python in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
        "$python" -m venv --clear "$venv" && return
        echo "Could not make $venv. On Debian or Ubuntu, run: apt-get install python3-venv" >&2
        exit 1
    done
    echo "redeliver needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
    exit 1
}

# ensure_installed EXTRA [GROUP]: installs the project, editable, unless that was done for this pyproject.toml.
ensure_installed() {
    make_venv
    stamp="$venv/.installed-${1:-core}-${2:-}"
    cmp -s "$root/pyproject.toml" "$stamp" && return
    echo "Installing redeliver${1:+[$1]} in $venv" >&2
    (
        cd "$root"
        export PIP_DISABLE_PIP_VERSION_CHECK=1
        # Dependency groups came with pip 25.1.
        [ -z "${2:-}" ] || "$venv/bin/python" -m pip install --quiet 'pip>=25.1'
        [ -z "$lowest" ] || "$venv/bin/python" scripts/_floors.py >"$venv/floors.txt"
        "$venv/bin/python" -m pip install --quiet --editable ".${1:+[$1]}" ${2:+--group "$2"} \
            ${lowest:+--constraint "$venv/floors.txt"}
    ) >&2
    cp "$root/pyproject.toml" "$stamp"
}
