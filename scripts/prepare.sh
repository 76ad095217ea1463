# Sourced by ./run, which sets $root. Chooses a route to the dependencies, and configures and builds with them.
#
# A route is a file that defines $python_env and two functions:
#   provide_toolchain  installs a compiler, CMake, Ninja, LibTorch and the libraries. It extends PATH and $cmake_args,
#                      and sets $toolchain to a text that changes whenever they do.
#   provide_python     installs $python_env, for the tests, the linters and the benchmark.

deps=$root/.deps
preset=${BRAID_PRESET:-default}
build=$root/build
[[ $preset == default || $preset == dev ]] || build+=-$preset
pins=$root/scripts/pins
cmake_args=()

say() { echo "run: $*" >&2; }
die() { say "$*" && exit 1; }
have() { command -v "$1" > /dev/null; }
pinned() { sed -e 's/ *#.*//; /^$/d' -e "${BRAID_TORCH:+s/^torch==.*/torch==$BRAID_TORCH/}" "$pins/$1.txt"; }

# ensure STAMP WANTED COMMAND...: runs COMMAND unless it has last finished, in this checkout, for the text WANTED.
ensure() {
  local stamp=$1 wanted=$root$'\n'$2
  [[ -f $stamp && $(< "$stamp") == "$wanted" ]] && return
  rm -f "$stamp"
  (
    [[ -w ${HOME-} ]] || { export HOME=$deps/home && mkdir -p "$HOME"; }
    "${@:3}"
  ) >&2 < /dev/null
  echo "$wanted" > "$stamp"
}

pip_install() {
  say "installing scripts/pins/$2.txt into $1"
  "$1/bin/python" -m pip install --disable-pip-version-check --no-compile --requirement <(pinned "$2")
}

configure() {
  say "configuring $build"
  # Installed headers keep their old dates, so Ninja would not see that they changed. Without its log it builds all.
  rm -f "$build/.ninja_log"
  cmake -S "$root" --preset "$preset" --fresh --log-level=WARNING "${cmake_args[@]}" > /dev/null
}

# One compiler for each core, but no more than fit in memory at 2 GB each.
build_jobs() {
  awk -v cores="$(env -u OMP_NUM_THREADS nproc)" '/^MemAvailable:/ { fit = int($2 / 2e6) }
    END { print (fit < 1 ? 1 : fit < cores ? fit : cores) }' /proc/meminfo
}

compile() {
  local launcher extra
  if have ccache; then
    launcher="env;CCACHE_DIR=${CCACHE_DIR:-$deps/ccache};CCACHE_BASEDIR=$root;CCACHE_DEPEND=1;CCACHE_NOHASHDIR=1"
    launcher+=";CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime;$(command -v ccache)"
    cmake_args+=("-DCMAKE_CXX_COMPILER_LAUNCHER=$launcher")
  fi
  read -ra extra <<< "${BRAID_CMAKE_ARGS-}"
  cmake_args+=("-DBRAID_PYTHON=$python_env/bin/python" "${extra[@]}")
  ensure "$build/CMakeFiles/run.stamp" "${cmake_args[*]} $toolchain" configure

  cd "$root" || exit
  NINJA_STATUS='[%f/%t, %e s] ' cmake --build --preset "$preset" \
    --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(build_jobs)}" ${1+--target "$@"} < /dev/null | sed -u '/Re-checking globbed directories/d; /^ninja: no work to do/d' >&2
}

# prepare [--python] [TARGET...]: installs and builds, one process at a time. Writes nothing to standard output.
prepare() {
  local installer=
  mkdir -p "$deps"
  exec 9> "$deps/lock"
  flock -n 9 || { say "waiting for another ./run in this checkout" && flock 9; }
  provide_toolchain
  if [[ $1 == --python ]]; then
    # Beside the compilers, which do not need it.
    {
      provide_python
      ensure "$python_env/tensorboard.stamp" "$(pinned pip-tensorboard)" pip_install "$python_env" pip-tensorboard
    } &
    installer=$!
    shift
  fi
  (compile "$@")
  [[ -z $installer ]] || wait "$installer"
  exec 9>&-
}

[[ $OSTYPE == linux* ]] || die "braid runs on Linux only"
conda=$(type -P micromamba mamba conda "${MAMBA_EXE-}" "${CONDA_EXE-}" | sed -n 1p) || true
route=system
[[ -n $conda && -z ${LibTorch_ROOT-}${BRAID_TORCH-} && $preset != cuda && $HOSTTYPE == x86_64 ]] && route=conda
case ${BRAID_ROUTE:-$route} in
  conda)
    # shellcheck source=scripts/conda.sh
    source "$root/scripts/conda.sh"
    ;;
  system)
    # shellcheck source=scripts/system.sh
    source "$root/scripts/system.sh"
    ;;
  *) die "BRAID_ROUTE is '$BRAID_ROUTE'; the choices are conda and system" ;;
esac
