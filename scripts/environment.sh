# Sourced by quickstart and test: makes .venv, and installs the given extras when they are new.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${MESHLOOP_VENV:-$root/.venv}
version=$(<"$root/.python-version")

# Prints the interpreter's real path, if it has our version. PYENV_VERSION steers pyenv's shims.
check_python() {
  PYENV_VERSION=$version "$1" -c '
import sys
print(sys.executable) if "%d.%d" % sys.version_info[:2] == sys.argv[1] else sys.exit(1)
' "$version" 2>/dev/null
}

find_python() {
  local candidate
  if [ -n "${PYTHON:-}" ]; then
    check_python "$PYTHON" && return
    echo "PYTHON=$PYTHON is not Python $version. Name one that is, or unset it." >&2
    return 1
  fi
  for candidate in $(type -ap "python$version") python3 \
    "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python \
    "$(uv python find --system --no-project "$version" 2>/dev/null)"; do
    check_python "$candidate" && return
  done
  echo "meshloop needs Python $version: get it with 'uv python install $version' or 'pyenv install $version', or name it in PYTHON." >&2
  return 1
}

set_up() {
  local python stamp="$venv/installed$1"
  if ! check_python "$venv/bin/python" >/dev/null || [ ! -x "$venv/bin/pip" ]; then
    python=$(find_python) || exit 1
    if [ -f "$venv/pyvenv.cfg" ]; then
      echo "Replacing $venv with an environment of Python $version." >&2
      "$python" -m venv --clear "$venv"
    else
      "$python" -m venv "$venv"
    fi
  fi
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing into $venv ..." >&2
    (cd "$root" && "$venv/bin/python" -m pip install --quiet --editable ".$1")
    cp "$root/pyproject.toml" "$stamp"
  fi
}
