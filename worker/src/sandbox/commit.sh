#!/bin/bash
# Commits all changes in the working folder with the message on standard input, and prints
# HEAD's id and subject.
set -eu
export GIT_AUTHOR_NAME=berm GIT_AUTHOR_EMAIL=berm@localhost GIT_COMMITTER_NAME=berm GIT_COMMITTER_EMAIL=berm@localhost
# Whatever the App has configured, no hook, signer or background process runs.
git() {
  command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.safecrlf=false -c commit.gpgSign=false \
    -c log.showSignature=false -c gc.auto=0 -c maintenance.auto=false "$@"
}

[ -e .git ] || git init --quiet --initial-branch=main
git add --all
if [ -e .git/MERGE_HEAD ] || ! git diff-index --cached --quiet HEAD -- 2>/dev/null; then
  git commit --quiet --allow-empty --cleanup=verbatim --file=-
fi
head=$(git log -1 --format='%H %<(1000,trunc)%s')
# The ref keeps the commit through a reset and a garbage collection.
git update-ref "refs/berm/commits/${head%% *}" HEAD
printf '\n%s\n' "$head"
