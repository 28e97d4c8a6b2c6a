ARG BASE
FROM $BASE AS tools
ENV ONLY_IN_TOOLS=1
RUN mkdir -p /out/bin && echo built >/out/bin/tool && chown ada:staff /out/bin/tool && chmod 2755 /out/bin/tool

FROM $BASE AS unused
RUN exit 1

FROM $BASE AS parent
ENV INHERITED=yes
WORKDIR /inherited
CMD ["parent"]

FROM parent
COPY --from=tools /out /from-name
COPY --from=0 --chown=1:2 /out/bin/t* ./
RUN echo "$INHERITED$ONLY_IN_TOOLS" >seen
