ARG BASE
FROM $BASE
COPY *.txt /texts/
COPY fil?.tx[st] /one/
COPY tree/*/deep.txt /deep/
COPY tree/in* /contents/
