# shellcheck shell=bash
# Helpers shared by build.sh and the scripts beside this file.

# shellcheck disable=SC2034
REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

step() { printf '\n==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# lacks COMMAND FIX: prints a line for stop_for if the command is missing.
lacks() { command -v "$1" >/dev/null || echo "$1 is missing. To fix: $2"; }

# stop_for LINES: ends with an error for each line, if there is any.
stop_for() { [[ ! $1 ]] || die "${1//$'\n'/$'\n'error: }"; }

# need COMMAND FIX
need() { stop_for "$(lacks "$@")"; }
