#!/bin/bash
# Runs a template's start command ($1), and repeats its ready command ($2) until that succeeds. The start
# command may end, as one that starts a daemon does, but not with an error.
eval "$1" &
start=$!

require_started() {
  if [[ -n $start ]] && ! kill -0 "$start" 2>/dev/null; then
    wait "$start" || exit
    start=
  fi
}

until (eval "$2") >/dev/null 2>&1; do
  require_started
  sleep 0.1
done
require_started
