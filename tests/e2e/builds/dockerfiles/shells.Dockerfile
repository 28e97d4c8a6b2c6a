ARG BASE
FROM $BASE
SHELL ["/bin/env", "MARK=custom", "/bin/sh", "-c"]
RUN echo "$MARK" >/mark
SHELL ["/bin/sh", "-c"]
RUN echo "${MARK:-none}" >>/mark
ENTRYPOINT ["/bin/echo", "entry"]
CMD echo "$HOME"
