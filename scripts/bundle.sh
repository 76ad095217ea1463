# The bundle route, which needs no network: the libraries that `./run bundle` has gathered, the machine's compiler and
# CMake, and the LibTorch inside the PyTorch of python3 unless LibTorch_ROOT names another.

[[ -f $bundle ]] || die "there is no $bundle; run ./run bundle on a machine with a network, and copy bundle/ here"
[[ -z ${BRAID_TORCH-} ]] || die "the bundle route takes the PyTorch of python3; unset BRAID_TORCH"
python=$(command -v python3 || true)
python_env=$(python3 -c 'import sys; print(sys.prefix)' 2> /dev/null || true)
torch=${LibTorch_ROOT:-$(module_folder torch)}
[[ -n $torch ]] || die "python3 has no PyTorch; activate an environment that has it, or set LibTorch_ROOT"
# conda keeps LibTorch in the environment itself.
[[ -n ${LibTorch_ROOT-} || -d $torch/include/torch ]] || torch=$python_env
if [[ -z ${BRAID_PRESET-} && -f $torch/lib/libtorch_cuda.so ]]; then
  preset=cuda
  build=$root/build-cuda
fi

unpack_bundle() {
  say "unpacking $bundle into $deps/bundle"
  rm -rf "$deps/bundle"
  mkdir -p "$deps/bundle"
  tar --extract --gzip --no-same-owner --file "$bundle" --directory "$deps/bundle"
}

provide_toolchain() {
  local checksum module
  # pip puts CMake and Ninja beside the interpreter.
  PATH+=${python_env:+:$python_env/bin}
  have "${CXX:-c++}" || die "there is no C++ compiler; put g++ 12 or later on the PATH, or name one in CXX"
  cmake -S "$root" --list-presets &> /dev/null || die "there is no CMake 3.25 or later; put one on the PATH"
  have ninja || cmake_args+=(-G "Unix Makefiles")
  checksum=$(cksum < "$bundle")
  ensure "$deps/bundle/run.stamp" "$checksum" unpack_bundle
  cmake_args+=("-DCMAKE_PREFIX_PATH=$deps/bundle" -DBRAID_FETCH=OFF)
  use_pyarrow "$(module_folder pyarrow)"
  use_libtorch "$torch" "$checksum"
  for module in pytest pytest_timeout psutil tensorboard transformers zstandard; do
    [[ -n $(module_folder $module) ]] || cmake_args+=(-DBRAID_PYTHON=)
  done
}

provide_python() {
  [[ ${cmake_args[*]} != *-DBRAID_PYTHON=* ]] ||
    say "python3 lacks packages of scripts/pins/pip-tools.txt, so tests/python is left out"
}

provide_doxygen() { have doxygen || die "the API reference needs doxygen on the PATH, and the bundle has none"; }
