#!/bin/bash
awk '{ sum += $1 } END { print sum }' numbers.txt >"$ANSWER_FILE"
