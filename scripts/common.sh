# What ./run and fetch.sh share. Both set $root to the checkout, and $deps to a folder that they may write to.

pins=$root/scripts/pins
conda=$(type -P micromamba mamba conda "${MAMBA_EXE-}" "${CONDA_EXE-}" | sed -n 1p) || true

say() { echo "${0##*/}: $*" >&2; }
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

# install_conda PREFIX [OPTION...] SPEC...: makes a new environment of packages from conda-forge.
install_conda() {
  rm -rf "$1"
  "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# unpack_debian FOLDER PACKAGE...: unpacks the packages, and those that they need at their own version, into a new
# folder. That takes no privileges.
unpack_debian() (
  local state=$1/apt siblings package
  local options=(-qq -o "Dir::State::Lists=$state" -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)")
  say "unpacking ${*:2} into $1"
  rm -rf "$1"
  mkdir -p "$state/partial"
  cd "$state" || exit
  apt-get "${options[@]}" update || exit
  mapfile -t siblings < <(apt-cache "${options[@]}" --no-all-versions show "${@:2}" | grep ^Depends: |
    grep -oP '\S+(?= \(= )')
  apt-get "${options[@]}" download "${@:2}" "${siblings[@]}" || exit
  for package in *.deb; do dpkg -x "$package" .. || exit; done
  rm -rf "$state"
)
