#!/bin/bash
# An App's Git operations. BERM_STEP names one, and BERM_ARGUMENT is its message or commit.
set -euo pipefail
shopt -s nullglob globstar
export GIT_AUTHOR_NAME=berm GIT_AUTHOR_EMAIL=berm@localhost GIT_COMMITTER_NAME=berm GIT_COMMITTER_EMAIL=berm@localhost

# Whatever the App has configured, no hook, signer or background process runs.
git() {
  command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.safecrlf=false -c commit.gpgSign=false \
    -c log.showSignature=false -c gc.auto=0 -c maintenance.auto=false -c core.quotePath=false -c color.ui=false \
    -c advice.addEmbeddedRepo=false -c core.protectNTFS=false "$@"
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
    locks=(.git/*.lock .git/refs/**/*.lock)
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

is_in_progress() {
  local mark
  for mark in MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD rebase-merge rebase-apply; do
    [ ! -e ".git/$mark" ] || return 0
  done
  [ -n "$(git ls-files --unmerged 2>/dev/null)" ]
}

stage() {
  [ -e .git ] || git init --quiet --initial-branch=main
  local locks=(.git/*.lock .git/refs/**/*.lock)
  ((${#locks[@]} == 0)) || fail "${locks[0]} is there, and a process may be using it."
  add_all
}

# The last two lines are the id and subject of the template's commit, if it is there, and of HEAD.
commit() {
  if [ -e .git/MERGE_HEAD ] || ! git diff-index --cached --quiet HEAD -- 2>/dev/null; then
    git commit --quiet --allow-empty --cleanup=verbatim --message="$1"
  fi
  local head
  head=$(git log -1 --format='%H %s')
  # The ref keeps the commit through a reset and a garbage collection.
  git update-ref "refs/berm/commits/${head%% *}" HEAD
  printf '\n%s\n%.100000s\n' "$(git log -1 --ignore-missing --format='%H %s' refs/berm/template --)" "$head"
}

# Prints the path that a reset would overwrite to make the file $1, if there is one.
print_in_the_way() {
  local path=. rest=$1/ nested=
  while [ -n "$rest" ]; do
    path+=/${rest%%/*} rest=${rest#*/}
    [[ -e $path || -L $path ]] || return 0
    [[ -d $path && ! -L $path ]] || break
    [ ! -e "$path/.git" ] || nested=$path
  done
  [[ -n $nested || -L $path || ! -d $path ]] || nested=$(find "$path" -name .git -printf %h -quit)
  [ -z "$nested" ] || fail "The commit has $1, where the nested repository ${nested#./} is now. Move that first." >&2
  printf ':(literal)%s\0' "${path#./}"
}

make_scratch() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
}

# Compares by a copy of the index that knows the new files, and so writes nothing in the App.
compare() {
  make_scratch
  [ ! -e .git/index ] || cp -p .git/index "$scratch/index"
  local -x GIT_INDEX_FILE=$scratch/index GIT_OBJECT_DIRECTORY=$scratch GIT_ALTERNATE_OBJECT_DIRECTORIES=$PWD/.git/objects
  add_all --intent-to-add
  git diff --no-ext-diff "$@" "$(git rev-parse --quiet --verify HEAD || git hash-object -t tree /dev/null)" --
}

case $BERM_STEP in
unlock) clear_stale_locks ;;
commit)
  if is_in_progress; then
    while IFS= read -rd '' path; do
      ! grep -qs '^<<<<<<< ' "./$path" || fail "A merge or rebase is in progress, and $path still has conflicts."
    done < <(git diff -z --name-only HEAD --)
  fi
  stage
  commit "$BERM_ARGUMENT"
  ;;
commit-before-stop)
  ! is_in_progress || fail "A merge or rebase is in progress, and is left as it is."
  stage
  commit "Save changes before stopping"
  ;;
# Leaves a sound repository, and succeeds if that has the commit.
find)
  git --git-dir=.git ls-files &>/dev/null || { rm -f .git/index && git --git-dir=.git read-tree HEAD; } &>/dev/null || true
  if ! git --git-dir=.git fsck --connectivity-only --no-dangling --no-reflogs &>/dev/null; then
    [ ! -e .git ] || mv .git "$(mktemp -d "$HOME/damaged-git.XXXXXX")"
    git init --quiet --initial-branch=main
  fi
  git rev-list --quiet --objects "$BERM_ARGUMENT" --
  ;;
# An ignored file is committed too, if the restore of the commit would overwrite it.
commit-before-restore)
  stage
  make_scratch
  while IFS= read -rd '' path; do
    print_in_the_way "$path"
  done < <(git diff -z --cached --name-only --no-renames --ignore-submodules --diff-filter=DT "$BERM_ARGUMENT" --) >"$scratch/paths"
  [ ! -s "$scratch/paths" ] || git add --force --pathspec-file-nul --pathspec-from-file="$scratch/paths"
  commit "Save changes before restoring"
  ;;
reset)
  git reset --quiet --hard "$BERM_ARGUMENT" --
  git update-ref "refs/berm/commits/$BERM_ARGUMENT" HEAD
  rm -rf .git/rebase-merge .git/rebase-apply .git/sequencer
  ;;
pack) git pack-objects --quiet --revs --stdout <<<"$BERM_ARGUMENT" 2>/dev/null ;;
# From a repository of its own, whose attributes overrule those that would leave out or alter files.
archive)
  make_scratch
  git init --quiet --bare --template= "$scratch"
  mkdir "$scratch/info"
  echo '* -export-ignore -export-subst' >"$scratch/info/attributes"
  GIT_OBJECT_DIRECTORY=$PWD/.git/objects git -C "$scratch" -c tar.umask=022 archive --format=tar "$BERM_ARGUMENT" 2>/dev/null
  ;;
unpack)
  git init --quiet --initial-branch=main
  git index-pack --stdin
  ;;
# Only with -z are names never quoted.
status) git --no-optional-locks status --short --no-renames --untracked-files=all -z | tr '\0' '\n' ;;
# Git cuts the line that it quotes after a hunk's numbers, and a Secret that is cut would not be masked.
diff) compare | LC_ALL=C sed -E 's/^(@@ [-+0-9, ]+ @@).*/\1/' ;;
stat) compare --stat=1000,900 --stat-graph-width=40 ;;
history) git log --ignore-missing --max-count=1000 --format='%H %aI %s' HEAD -- ;;
esac
