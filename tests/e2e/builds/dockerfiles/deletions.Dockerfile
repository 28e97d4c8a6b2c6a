ARG BASE
FROM $BASE
RUN rm /data/file && rm -r /data/folder && mkdir /data/folder && echo new >/data/folder/new
RUN mv /data/renamed /data/moved && mkfifo /data/fifo
RUN echo temporary >/gone
RUN rm /gone
