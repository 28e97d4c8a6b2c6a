ARG BASE
FROM $BASE
RUN mkdir -m 1777 /out
USER ada
RUN id >/out/name; echo "$HOME" >>/out/name
USER ada:staff
RUN echo "$(id -u):$(id -g)" >/out/group
USER 4321:4321
RUN echo "$(id -u):$(id -g)" >/out/numbers
COPY file.txt /out/copied-as-root
USER ada
