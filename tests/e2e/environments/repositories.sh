#!/usr/bin/env bash
# Makes repositories in the current folder, and nginx's configuration to serve them on $PORT.
set -eu
export GIT_AUTHOR_NAME=test GIT_AUTHOR_EMAIL=test@localhost GIT_COMMITTER_NAME=test GIT_COMMITTER_EMAIL=test@localhost
commit() { git -C "$1" add -A && git -C "$1" commit -qm "$2"; }
version() { echo "echo $1" >project.git/run && chmod +x project.git/run && commit project.git "$1"; }
for name in project empty large zeroes; do git init -q -b trunk $name.git; done
ln -s run project.git/link
version one
git -C project.git tag -a v1 -m v1
version two
git -C project.git checkout -qb feature/x
version three
git -C project.git checkout -q trunk
head -c 3M /dev/urandom >large.git/data && commit large.git large
head -c 3M /dev/zero >zeroes.git/data && commit zeroes.git zeroes

openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost -days 2 \
  -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE 2>/dev/null
cat >nginx.conf <<CONF
daemon off; master_process off; pid nginx.pid; user root; events {}
http { server {
  listen 127.0.0.1:$PORT ssl; ssl_protocols TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem; access_log access.log;
  rewrite ^/moved(/.*) https://localhost:$PORT\$1 permanent;
  rewrite ^/away(/.*) https://127.0.0.2:$PORT\$1 permanent;
  location / {
    include /etc/nginx/fastcgi_params; fastcgi_pass unix:$PWD/cgi;
    fastcgi_param SCRIPT_FILENAME $(git --exec-path)/git-http-backend; fastcgi_param PATH_INFO \$uri;
    fastcgi_param GIT_PROJECT_ROOT $PWD; fastcgi_param GIT_HTTP_EXPORT_ALL 1;
  }
} }
CONF
