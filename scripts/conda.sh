# The conda route: everything, the compiler included, comes pinned from conda-forge.

python_env=$deps/conda-python
python=$python_env/bin/python

[[ -n $conda ]] || die "BRAID_ROUTE is 'conda', but none of micromamba, mamba and conda is on the PATH"
[[ -z ${LibTorch_ROOT-} ]] || die "the conda route brings its own LibTorch; unset LibTorch_ROOT or BRAID_ROUTE"

[[ -z ${BRAID_TORCH-} && $preset != cuda ]] || die "BRAID_TORCH and the cuda preset need PyPI's torch; unset BRAID_ROUTE"

# create_environment NAME PINS [OPTION...]
create_environment() {
  local specs
  mapfile -t specs <<< "$2"
  say "installing $deps/$1 (up to a few minutes)"
  install_conda "$deps/$1" "${@:3}" "${specs[@]}"
}

provide_environment() { ensure "$deps/$1/run.stamp" "$2" create_environment "$@"; }

provide_toolchain() {
  local prefix=$deps/conda-build
  toolchain=$(pinned conda-build && pinned conda-libraries)
  provide_environment conda-build "$toolchain"
  PATH=$prefix/bin:$PATH
  cmake_args+=("-DCMAKE_CXX_COMPILER=$prefix/bin/clang++" "-DCMAKE_PREFIX_PATH=$prefix"
    -DCMAKE_{EXE,SHARED,MODULE}_LINKER_FLAGS=-fuse-ld=mold)
}

provide_python() {
  provide_environment conda-python "$(pinned conda-python)"
  provide_readers
}

gather_libraries() {
  libraries=$deps/conda-libraries
  provide_environment conda-libraries "$(pinned conda-libraries)" --no-deps
}

provide_doxygen() {
  provide_environment conda-docs "$(pinned conda-docs)"
  PATH=$deps/conda-docs/bin:$PATH
}
