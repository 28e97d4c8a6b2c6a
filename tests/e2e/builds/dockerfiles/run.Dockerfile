ARG BASE
FROM $BASE
RUN mkdir -p /a/b && echo shell >/a/b/shell \
    # This comment is no part of the command.
    && chmod 4750 /a/b/shell && ln /a/b/shell /a/twin && ln -s b/shell /a/link
RUN ["/bin/touch", "/a/$not-expanded", "/a/with space"]
RUN umask >/a/umask; pwd >/a/pwd; echo "$HOME" >/a/home; cat >/a/input
