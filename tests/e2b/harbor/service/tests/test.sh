#!/bin/bash
if [ "$(curl -s localhost:8000) $(whoami)" = 'welcome web' ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
