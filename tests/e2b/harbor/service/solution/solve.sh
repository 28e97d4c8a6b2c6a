#!/bin/bash
setsid python3 -m http.server 8000 >/dev/null 2>&1 &
until curl -s localhost:8000; do sleep 0.1; done
