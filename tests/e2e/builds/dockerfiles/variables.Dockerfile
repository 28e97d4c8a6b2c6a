ARG BASE
FROM $BASE
ENV A=1 B="two words" C=three\ words D='$literal'
ENV A=2 E=$A
ENV OLD the older form
ENV PATH=/opt/tools:$PATH FROM_BASE=${FROM_BASE}-extended
RUN env | grep -v '^HOSTNAME=' | sort >/variables
ENV LAST=after-the-last-step
