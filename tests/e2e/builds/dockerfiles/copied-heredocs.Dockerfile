ARG BASE
FROM $BASE
COPY <<END /etc/note
first
  second
END
COPY --chmod=755 <<'tool' <<'other' /opt/
#!/bin/sh
echo "$1"
tool
plain
other
