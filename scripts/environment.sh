# Sourced by quickstart and test: makes .venv, and installs the given extras when they are new.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${MESHLOOP_VENV:-$root/.venv}

set_up() {
  local stamp="$venv/installed$1"
  [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing into $venv ..." >&2
    "$venv/bin/python" -m pip install --quiet --editable "$root$1"
    cp "$root/pyproject.toml" "$stamp"
  fi
}
