ARG BASE
FROM scratch AS files
COPY tree /tree

FROM $BASE AS base

FROM scratch
COPY --from=base /bin /bin
COPY --from=base /etc/passwd /etc/group /etc/
COPY --from=files /tree/inner /inner
RUN echo works >/ran
