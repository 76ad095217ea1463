#!/usr/bin/env bash
# lint.sh [FOLDER...]: runs every linter on the folders, or on the whole tree, and fails if any of them objects.
# ./run lint puts the linters on the PATH, and makes build/'s compile commands and precompiled headers.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
folders=("${@%/}")
(($#)) || folders=(.)
for folder in "${folders[@]}"; do
  [[ -e $folder ]] || { echo "lint: '$folder' is no path in the checkout" >&2 && exit 2; }
done
failed=()
git rev-parse --git-dir > /dev/null

# The folders' files that match a pattern, committed or new.
files() {
  git ls-files --cached --others --exclude-standard "${folders[@]}" | grep -E "$1" | grep -vxFf <(git ls-files --deleted)
}

# What the compiler is given for the folders: their unity sources in build/, and any file that is compiled alone.
translation_units() {
  local folder
  for folder in "${folders[@]}"; do
    sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' build/compile_commands.json |
      grep -F -e "$(realpath "$folder")" -e "$(realpath -m "build/$folder")" | grep -vE '_pch(_base)?\.' || true
  done | sort -u
}

# check NAME XARGS-ARGS...: runs a linter on the files that standard input lists, if there are any.
check() {
  local start=$SECONDS
  xargs -rd '\n' "${@:2}" || failed+=("$1")
  echo "lint: $1 took $((SECONDS - start)) s"
}

# clang-tidy cannot read a header that g++ has precompiled, and parses its text instead.
tidy=(clang-tidy -p build --quiet --extra-arg=-Wno-ignored-gch)
# tidy_scope.cpp makes clang-tidy several times as fast. It needs clang's headers, which only the conda route has.
tools=$(dirname "$(command -v clang-tidy)")/..
if [[ -d $tools/include/clang ]]; then
  plugin=$tools/lib/braid_tidy_scope.so
  [[ $plugin -nt scripts/tidy_scope.cpp ]] ||
    "$tools/bin/clang++" -std=c++20 -Wall -Wextra -Werror -shared -fPIC scripts/tidy_scope.cpp -o "$plugin"
  tidy+=(--load "$plugin")
fi

check clang-format clang-format --dry-run --Werror < <(files '\.(h|cpp|cu)$')
check "ruff check" ruff check --quiet < <(files '\.py$')
check "ruff format" ruff format --quiet --diff < <(files '\.py$')
check mypy python -m mypy --no-error-summary < <(files '\.py$' | grep -v ^tests/)
check shellcheck shellcheck --external-sources --check-sourced < <(files '(^|/)run$|^scripts/(lint|docs|fetch)\.sh$')
check "the API reference" -I{} scripts/docs.sh < <(files '^include/|^docs/(api\.dox|Doxyfile)$' | sed -n 1p)
check clang-tidy -n 1 -P "$(nproc)" "${tidy[@]}" < <(translation_units)
# The build has no compile command for these two. The plugin is checked wherever it is used.
json=$(sed -n 's/^nlohmann_INCLUDE_DIR:PATH=//p' build/CMakeCache.txt)
check "clang-tidy of the build's own C++" -I{} clang-tidy --quiet ${plugin:+--load "$plugin"} {} -- -xc++ -std=c++20 \
  -Wno-pragma-once-outside-header -idirafter "$json" < <(files "^cmake/.*\.h\$${plugin:+|^scripts/.*\.cpp\$}")

((${#failed[@]} == 0)) || { printf 'lint: %s failed\n' "${failed[@]}" >&2 && exit 1; }
