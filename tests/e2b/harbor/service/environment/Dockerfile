FROM default
ARG PAGE=welcome
RUN useradd --create-home web \
    && mkdir -p /srv/site \
    && echo "$PAGE" >/srv/site/index.html
USER web
WORKDIR /srv/site
