#!/usr/bin/env bash
# Gets libraries or tools into a folder, without privileges. The build calls it for what the machine lacks.
#
#   fetch.sh libraries FOLDER CONDA:DEBIAN...  conda-forge's pinned packages, or else Debian's or Ubuntu's in FOLDER/usr
#   fetch.sh pyarrow FOLDER                    PyPI's pyarrow, which holds Apache Arrow's C++ libraries
#   fetch.sh cmake FOLDER                      PyPI's CMake and Ninja
#   fetch.sh ccache FOLDER                     conda-forge's ccache
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
folder=$2
deps=$(dirname "$folder")
mkdir -p "$deps"
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"

# pip_into FOLDER PINS [OPTION...]
pip_into() {
  local python=python3
  if ! python3 -m pip --version &> /dev/null; then # as in the environments that uv makes
    python3 -m venv "$deps/pip" || return
    python=$deps/pip/bin/python
  fi
  say "getting $(pinned "$2" | xargs) from PyPI"
  rm -rf "$1"
  PIP_USER=0 PIP_REQUIRE_VIRTUALENV=0 PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --target "$1" \
    --disable-pip-version-check --no-compile --no-deps --only-binary :all: --requirement <(pinned "$2") "${@:3}"
}

from_conda_forge() {
  local specs
  mapfile -t specs < <({ pinned conda-libraries && pinned conda-build; } | grep -f <(printf '^%s=\n' "${@%:*}"))
  say "getting ${specs[*]} from conda-forge"
  if [[ -n $conda ]]; then
    install_conda "$folder" "${specs[@]}" || return
  else
    pip_into "$deps/rattler" pip-rattler || return
    rm -rf "$folder"
    PYTHONPATH=$deps/rattler python3 "$root/scripts/conda_forge.py" "$folder" "${specs[@]}" || return
  fi
}

from_debian() {
  local packages
  IFS=', ' read -ra packages <<< "${*#*:}"
  have apt-get && unpack_debian "$folder" "${packages[@]}"
}

get_libraries() {
  from_conda_forge "$@" || from_debian "$@"
  # These libraries work with the compiler's own runtime, which a second one in the program's RUNPATH would displace.
  rm -f "$folder"/lib/lib{stdc++,gcc_s,gomp,atomic}.so*
}

case $1 in
  libraries) ensure "$folder/run.stamp" "${*:3} $(pinned conda-libraries)" get_libraries "${@:3}" ;;
  # Nothing imports the wheel, so it need not be for this Python.
  pyarrow) ensure "$folder/run.stamp" "$(pinned pip-arrow)" pip_into "$folder" pip-arrow --python-version 3.13 ;;
  cmake) ensure "$folder/run.stamp" "$(pinned pip-cmake)" pip_into "$folder" pip-cmake ;;
  ccache) ensure "$folder/run.stamp" "$(pinned conda-build)" from_conda_forge ccache ;;
  *) die "cannot fetch '$1'; the choices are libraries, pyarrow, cmake and ccache" ;;
esac
