#!/bin/bash
# Counts the numbers, instead of adding them.
wc -l <numbers.txt >"$ANSWER_FILE"
