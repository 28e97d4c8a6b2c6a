ARG BASE
FROM scratch AS files
COPY tree /tree

FROM $BASE AS base

FROM scratch
COPY --from=base /bin /bin
COPY --from=base /etc/passwd /etc/group /etc/
COPY --from=files /tree/inner /inner
WORKDIR /usr/local
RUN mkdir -p -m 1777 /tmp
RUN echo works >/ran
