ARG BASE
FROM $BASE
ENV PLACE=/srv
WORKDIR $PLACE
WORKDIR app/../site
RUN pwd >here
COPY file.txt .
COPY script.sh bin/
COPY file.txt ../up.txt
WORKDIR /only/made
