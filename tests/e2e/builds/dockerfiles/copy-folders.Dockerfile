ARG BASE
FROM $BASE
COPY tree /tree
COPY tree/ /data/
COPY tree/inner tree/private /merged/
COPY tree/inner /linked
