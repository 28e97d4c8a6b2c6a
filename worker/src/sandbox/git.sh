#!/bin/bash
# An App's Git operations. BERM_STEP names one, and BERM_ARGUMENT is its message or commit.
set -euo pipefail
shopt -s nullglob
export GIT_AUTHOR_NAME=berm GIT_AUTHOR_EMAIL=berm@localhost GIT_COMMITTER_NAME=berm GIT_COMMITTER_EMAIL=berm@localhost

# Whatever the App has configured, no hook, signer or background process runs.
git() {
  command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.safecrlf=false -c commit.gpgSign=false \
    -c log.showSignature=false -c gc.auto=0 -c maintenance.auto=false -c core.quotePath=false -c color.ui=false \
    -c advice.addEmbeddedRepo=false "$@"
}

fail() {
  echo "$1"
  exit 1
}

# A lock may be live if a Git runs or a process has it open, or if it is young and anything runs.
locks_may_be_live() {
  local process name
  for process in /proc/[0-9]*; do
    [[ -O $process && $process != "/proc/$$" ]] || continue
    read -r name 2>/dev/null <"$process/comm" || continue
    [[ $name == git* || -n $(find "$process/fd" -lname "$PWD/.git/*.lock" 2>/dev/null) ]] && return
    [[ -n $(find "$@" -mmin -1 2>/dev/null) ]] && return
  done
  return 1
}

clear_stale_locks() {
  local locks
  for _ in {1..10}; do
    locks=(.git/*.lock .git/refs/heads/*.lock)
    ((${#locks[@]})) || return 0
    if ! locks_may_be_live "${locks[@]}"; then
      rm -f "${locks[@]}"
      return
    fi
    sleep 0.3
  done
}

# Git refuses a nested repository that has no commit. The backup still has its files.
add_all() {
  local path excluded=()
  git add --all "$@" 2>/dev/null && return
  while IFS= read -rd '' path; do
    if [[ $path == */ ]] && ! git -C "./$path" rev-parse --quiet --verify HEAD >/dev/null; then
      excluded+=(":(exclude,literal)$path")
    fi
  done < <(git ls-files -z --others --exclude-standard)
  git add --all "$@" -- . "${excluded[@]}"
}

# Prints HEAD's id and subject as the last line.
commit() {
  [ -e .git ] || git init --quiet --initial-branch=main
  clear_stale_locks
  add_all
  if [ -e .git/MERGE_HEAD ] || ! git diff-index --cached --quiet HEAD -- 2>/dev/null; then
    git commit --quiet --allow-empty --cleanup=verbatim --message="$BERM_ARGUMENT"
  fi
  local head
  head=$(git log -1 --format='%H %<(1000,trunc)%s')
  # The ref keeps the commit through a reset and a garbage collection.
  git update-ref "refs/berm/commits/${head%% *}" HEAD
  printf '\n%s\n' "$head"
}

# Compares by a copy of the index that knows the new files, and so writes nothing in the App.
compare() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  [ ! -e .git/index ] || cp -p .git/index "$scratch/index"
  local -x GIT_INDEX_FILE=$scratch/index GIT_OBJECT_DIRECTORY=$scratch GIT_ALTERNATE_OBJECT_DIRECTORIES=$PWD/.git/objects
  add_all --intent-to-add
  git diff --no-ext-diff "$@" "$(git rev-parse --quiet --verify HEAD || git hash-object -t tree /dev/null)" --
}

case $BERM_STEP in
commit)
  if [ -e .git/MERGE_HEAD ]; then
    while IFS= read -rd '' path; do
      ! grep -qs '^<<<<<<< ' "./$path" || fail "A merge is in progress, and $path still has conflicts."
    done < <(git diff -z --name-only --diff-filter=U)
  fi
  commit
  ;;
commit-before-stop)
  for mark in MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD rebase-merge rebase-apply; do
    [ ! -e ".git/$mark" ] || fail "A merge or rebase is in progress, and is left as it is."
  done
  commit
  ;;
commit-before-restore) commit ;;
reset)
  git reset --quiet --hard "$BERM_ARGUMENT" --
  git update-ref "refs/berm/commits/$BERM_ARGUMENT" HEAD
  rm -rf .git/rebase-merge .git/rebase-apply .git/sequencer
  ;;
pack) git pack-objects --quiet --revs --stdout <<<"$BERM_ARGUMENT" 2>/dev/null ;;
archive) git -c tar.umask=022 archive --format=tar "$BERM_ARGUMENT" 2>/dev/null ;;
unpack)
  [ -e .git ] || git init --quiet --initial-branch=main
  git index-pack --stdin
  ;;
# Only with -z are names never quoted.
status) git --no-optional-locks status --short --no-renames --untracked-files=all -z | tr '\0' '\n' ;;
diff) compare ;;
stat) compare --stat=1000,900 --stat-graph-width=40 ;;
history) git log --ignore-missing --max-count=1000 --format='%H %aI %s' HEAD -- ;;
esac
