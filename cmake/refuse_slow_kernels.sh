#!/bin/sh
# Runs the nvcc command in its arguments, and fails if ptxas serialised a kernel's wgmma
# instructions or ignored its setmaxnreg. ptxas reports both as information, which no flag turns
# into an error, although either costs a large part of the kernel's speed.

output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
[ "$status" -eq 0 ] || exit "$status"

if printf '%s\n' "$output" | grep -Eq 'Potential Performance Loss|\(C75(08|1[0-5])\)'; then
  echo "error: PAGEWARP_STRICT refuses the performance loss that ptxas reports above" >&2
  exit 1
fi
