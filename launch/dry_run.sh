# shellcheck shell=bash
# Sourced by the launch scripts that take --dry-run as their first argument.

dry_run=false
if [ "${1:-}" = --dry-run ]; then dry_run=true; shift; fi

# Its arguments as one line that a shell reads back as they are.
quoted() {
  local word words=()
  for word in "$@"; do
    if [[ $word =~ ^[[:alnum:]_./:=@%+,-]+$ ]]; then words+=("$word"); else words+=("'${word//\'/\'\\\'\'}'"); fi
  done
  printf '%s\n' "${words[*]}"
}

act() { if $dry_run; then quoted "$@"; else "$@"; fi; }

# Prints the comment at the top of the calling script.
usage() { sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2; exit 2; }
