ARG BASE
FROM $BASE
ENV NAME=world
RUN <<END
echo "hello $NAME" >/script
# A comment
echo second >>/script
END
RUN cat <<ONE >/one && cat <<'TWO' >/two
expanded $NAME
ONE
literal $NAME
TWO
