ARG BASE
FROM $BASE
ARG URL
ADD $URL /downloads/
ADD --chown=ada --chmod=755 $URL /tool
ADD --checksum=sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a $URL /checked
