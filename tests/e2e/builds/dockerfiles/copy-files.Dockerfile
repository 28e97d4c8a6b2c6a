ARG BASE
FROM $BASE
COPY file.txt /renamed
COPY file.txt /new/folder/
COPY file.txt script.sh /both/
COPY ["with space.txt", "/a space/"]
COPY script.sh /data
COPY link-to-file /followed
COPY script.sh /data/file
