ARG BASE
FROM $BASE
ADD archives/plain.tar /plain/
ADD archives/packed.tar.gz archives/other.tar.xz /unpacked/
ADD archives/not-an-archive.gz file.txt /kept/
COPY archives/plain.tar /copied/
