ARG BASE
FROM $BASE
ARG OWNER=ada
COPY --chown=ada:staff tree /named
COPY --chown=1234:5678 file.txt /numbers/
COPY --chown=77 file.txt /one-number
COPY --chown=$OWNER --chmod=640 script.sh /expanded
COPY --chmod=700 tree/inner /modes
