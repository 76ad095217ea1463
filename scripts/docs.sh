#!/usr/bin/env bash
# docs.sh [FOLDER]: writes the API reference into FOLDER, or build/docs, and fails if any public name has no comment.
# ./run docs and ./run lint put Doxygen on the PATH.
set -euo pipefail

output=$(realpath -m "${1-$(dirname "${BASH_SOURCE[0]}")/../build/docs}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() { echo "docs: $*" >&2 && exit 1; }

# Doxygen reports nothing inside a header or a namespace that has no comment of its own.
while read -r header; do
  fail "$header has no comment: begin it with '/// \\file' and a sentence on what it holds"
done < <(grep -rLE '^(///|/\*\*| \*) \\file' include/braid)
while read -r name; do
  grep -qE "\\\\namespace (.*::)?$name\$" docs/api.dox || fail "describe the namespace $name in docs/api.dox"
done < <(grep -rhoP '^namespace \K(?!torch|c10|at\b)[\w:]+' include/braid | grep -vw detail | sort -u)

mkdir -p "$output"
BRAID_DOCS_DIR=$output doxygen docs/Doxyfile
echo "$output/index.html"
