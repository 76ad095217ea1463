# The system route: the machine's compiler and Python, Debian's or Ubuntu's libraries, and the LibTorch inside PyPI's
# torch unless LibTorch_ROOT names another. Only a missing compiler, Python or Doxygen needs root.

python_env=$deps/venv${BRAID_TORCH:+-$BRAID_TORCH}
python=$python_env/bin/python

install_as_root() {
  local sudo=()
  have apt-get || die "install your system's equivalent of '$*', or put micromamba on the PATH, and run again"
  if ((EUID != 0)); then
    sudo=(sudo)
    { have sudo && sudo -v; } || die "ask an administrator to run: apt-get update && apt-get install $*"
  fi
  say "installing $* with apt-get"
  "${sudo[@]}" apt-get -qq update
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 install --no-install-recommends "$@"
}

gather_libraries() {
  local packages
  have apt-get || die "a bundle is made with apt-get or from conda-forge; put micromamba on the PATH, and run again"
  mapfile -t packages < <(pinned debian)
  libraries=$deps/debian/usr
  ensure "$deps/debian/run.stamp" "${packages[*]}" unpack_debian "$deps/debian" "${packages[@]}"
}

provide_libraries() {
  # On another distribution, CMake fetches those that are missing.
  have apt-get && ! pinned debian | xargs dpkg -s &> /dev/null || return 0
  gather_libraries
  cmake_args+=("-DCMAKE_PREFIX_PATH=$libraries")
}

create_venv() {
  python3 -c 'import ensurepip' 2> /dev/null || install_as_root python3-venv
  python3 -m venv --clear "$1"
  pip_install "$@"
}

provide_venv() { ensure "$1/run.stamp" "$(pinned "$2")" create_venv "$@"; }

provide_toolchain() {
  local torch=${LibTorch_ROOT-}
  have "${CXX:-c++}" || install_as_root g++ >&2
  if ! have ninja || ! cmake -S "$root" --list-presets &> /dev/null; then
    provide_venv "$deps/cmake" pip-cmake
    PATH=$deps/cmake/bin:$PATH
  fi
  provide_libraries
  if [[ -z $torch ]]; then
    provide_venv "$python_env" pip-torch
    torch=$(echo "$python_env"/lib/python3*/site-packages/torch)
    ensure "$python_env/arrow.stamp" "$(pinned pip-arrow)" pip_install "$python_env" pip-arrow
    use_pyarrow "${torch%/*}/pyarrow"
  else
    use_pyarrow "$(module_folder pyarrow)"
  fi
  use_libtorch "$torch" "$(pinned debian)"
}

provide_python() {
  provide_venv "$python_env" pip-torch
  ensure "$python_env/tools.stamp" "$(pinned pip-tools)" pip_install "$python_env" pip-tools
  provide_readers
}

provide_doxygen() { have doxygen || install_as_root doxygen >&2; }
