# Sourced by ./run, which sets $root. Chooses a route to the dependencies, and configures and builds with them.
#
# A route is a file that defines $python_env, its $python, and these functions:
#   provide_toolchain  installs a compiler, CMake, Ninja, LibTorch and the libraries. It extends PATH and $cmake_args,
#                      and sets $toolchain to a text that changes whenever they do.
#   provide_python     installs $python_env, for the tests, the linters and the benchmark.
#   provide_doxygen    puts Doxygen on the PATH, for the API reference and its check.
#   gather_libraries   installs the libraries alone, for a bundle, and sets $libraries to their prefix. The bundle route
#                      has no such function.

deps=$root/.deps
preset=${BRAID_PRESET:-default}
build=$root/build
[[ $preset == default || $preset == dev ]] || build+=-$preset
bundle=$root/bundle/libraries.tar.gz
cmake_args=()
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"

pip_install() {
  say "installing scripts/pins/$2.txt into $1"
  "$1/bin/python" -m pip install --disable-pip-version-check --no-compile --requirement <(pinned "$2") "${@:3}"
}

# The programs with which the tests read what braid writes.
provide_readers() {
  ensure "$python_env/tensorboard.stamp" "$(pinned pip-tensorboard)" pip_install "$python_env" pip-tensorboard
  ensure "$python_env/fine-tuning.stamp" "$(pinned pip-fine-tuning)" pip_install "$python_env" pip-fine-tuning
  ensure "$python_env/transformers4.stamp" "$(pinned pip-transformers4)" \
    pip_install "$python_env" pip-transformers4 --no-deps --upgrade --target "$python_env/transformers4"
}

# The folder of a module of python3, which is not imported. Empty if there is no such module.
module_folder() {
  python3 -c 'import importlib.util, os, sys; print(os.path.dirname(importlib.util.find_spec(sys.argv[1]).origin))' \
    "$1" 2> /dev/null || true
}

# use_libtorch FOLDER LIBRARIES: builds with the machine's compiler against that LibTorch. LIBRARIES is a text that
# changes whenever the other libraries do.
use_libtorch() {
  [[ -f $1/lib/libtorch_cpu.so ]] || die "'$1' has no lib/libtorch_cpu.so. LibTorch_ROOT should be an" \
    "unpacked LibTorch archive, a conda environment, or the torch folder of a Python installation"
  toolchain="$2 $("${CXX:-c++}" --version) $(stat -L -c %s,%Y "$1/lib/libtorch_cpu.so") $(type -P nvcc || true)"
  cmake_args+=("-DLibTorch_ROOT=$(realpath "$1")")
}

# use_pyarrow FOLDER: takes Apache Arrow from that pyarrow, whose wheel has the headers and the libraries. Without them,
# CMake looks in the usual places. The names of the libraries hold their version, so an upgrade configures again.
use_pyarrow() {
  local arrow=("$1"/libarrow.so.*)
  [[ ! -f ${arrow[0]} ]] || cmake_args+=("-DApacheArrow_ROOT=$1" "-DApacheArrow_arrow_LIBRARY=${arrow[0]}")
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
  cmake_args=("-DBRAID_PYTHON=$python" "${cmake_args[@]}" "${extra[@]}")
  ensure "$build/CMakeFiles/run.stamp" "${cmake_args[*]} $toolchain" configure

  cd "$root" || exit
  NINJA_STATUS='[%f/%t, %e s] ' cmake --build --preset "$preset" \
    --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(build_jobs)}" ${1+--target "$@"} < /dev/null | sed -u '/Re-checking globbed directories/d; /^ninja: no work to do/d' >&2
}

lock_checkout() {
  mkdir -p "$deps"
  exec 9> "$deps/lock"
  # Any other status is that of a file system without locks.
  flock -n 9 2> /dev/null || (($? != 1)) || { say "waiting for another ./run in this checkout" && flock 9; }
}

# prepare [--python] [TARGET...]: installs and builds, one process at a time. Writes nothing to standard output.
prepare() {
  local installer=
  lock_checkout
  provide_toolchain
  if [[ ${1-} == --python ]]; then
    # Beside the compilers, which do not need it.
    provide_python &
    installer=$!
    shift
  fi
  (compile "$@")
  [[ -z $installer ]] || wait "$installer"
  exec 9>&-
}

write_bundle() {
  lock_checkout
  gather_libraries
  mkdir -p "$root/bundle"
  tar --create --gzip --file "$bundle.partial" --directory "$libraries" --exclude=share/doc --exclude=share/man \
    --exclude='libicu*.a' --exclude='libicui18n.*' include lib share
  mv "$bundle.partial" "$bundle"
  say "wrote $bundle, $(du -h "$bundle" | cut -f 1). Copy the checkout with bundle/, and without .deps/ and build*/"
}

# is_installed FOLDER...: whether any of these folders of .deps/ was installed for this checkout, and not copied into it.
is_installed() { grep -qsxF "$root" "${@/%//run.stamp}"; }

[[ $OSTYPE == linux* ]] || die "braid runs on Linux only"
route=system
[[ -n $conda && -z ${LibTorch_ROOT-}${BRAID_TORCH-} && $preset != cuda && $HOSTTYPE == x86_64 ]] && route=conda
if [[ -f $bundle && ${1-} != bundle && -z ${BRAID_ROUTE-}${BRAID_TORCH-} ]] && ! is_installed "$deps"/{conda-build,venv*}; then
  if [[ -n ${LibTorch_ROOT:-$(module_folder torch)} ]]; then
    route=bundle
  elif ! is_installed "$deps"/{conda-libraries,debian}; then
    die "this checkout has a bundle, but python3 has no PyTorch. Activate an environment that has it, or set" \
      "BRAID_ROUTE=$route to install from the network"
  fi
fi
case ${BRAID_ROUTE:-$route} in
  conda)
    # shellcheck source=scripts/conda.sh
    source "$root/scripts/conda.sh"
    ;;
  system)
    # shellcheck source=scripts/system.sh
    source "$root/scripts/system.sh"
    ;;
  bundle)
    [[ ${1-} != bundle ]] || die "a bundle is made on the conda or the system route; unset BRAID_ROUTE"
    # shellcheck source=scripts/bundle.sh
    source "$root/scripts/bundle.sh"
    ;;
  *) die "BRAID_ROUTE is '$BRAID_ROUTE'; the choices are conda, system and bundle" ;;
esac
