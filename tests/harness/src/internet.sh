#!/usr/bin/env bash
# Makes, in the current folder, Git repositories, a package for each of npm, pip and apt, and the
# configuration of the servers that offer them on $ADDRESS.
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


# `private/app.git` needs a login. It has a pointer of Git LFS, and the submodule `lib`, which has `project.git`
# as its own. Only a pull request leads to one of its commits.
submodule() {
  git -C "$1" config --file .gitmodules "submodule.$2.path" "$2"
  git -C "$1" config --file .gitmodules "submodule.$2.url" "$3"
  git -C "$1" update-index --add --cacheinfo "160000,$4,$2"
  git -C "$1" add .gitmodules && git -C "$1" commit -qm "$2"
}
for name in app lib; do git init -q -b trunk private/$name.git; done
submodule private/lib.git inner https://a.test/project.git "$(git -C project.git rev-parse 'v1^{commit}')"
printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 5\n' 0 >private/app.git/model.bin
commit private/app.git first
submodule private/app.git lib ../lib.git "$(git -C private/lib.git rev-parse HEAD)"
git -C private/app.git update-ref refs/pull/1/head "$(git -C private/app.git commit-tree -p HEAD -m proposed 'HEAD^{tree}')"

mkdir -p files/{npm,simple/greeting,apt} package wheel/greeting-1.dist-info deb/{DEBIAN,usr/share}
echo hello >files/hello
truncate -s 1G files/large

echo '{"name": "greeting", "version": "1.0.0"}' >package/package.json
echo 'module.exports = "from npm";' >package/index.js
tar -czf files/npm/greeting.tgz package
jq '{name, "dist-tags": {latest: .version}, versions: {(.version): (. + {dist: {tarball: "https://registry.test/npm/greeting.tgz"}})}}' \
  package/package.json >files/npm/greeting

echo 'print("from pip")' >wheel/greeting.py
printf 'Metadata-Version: 2.1\nName: greeting\nVersion: 1\n' >wheel/greeting-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >wheel/greeting-1.dist-info/WHEEL
touch wheel/greeting-1.dist-info/RECORD
(cd wheel && zip -qr ../files/simple/greeting/greeting-1-py3-none-any.whl .)
echo '<!doctype html><a href="greeting-1-py3-none-any.whl">greeting</a>' >files/simple/greeting/index.html

echo from apt >deb/usr/share/greeting
printf 'Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: test <test@localhost>\nDescription: test\n' >deb/DEBIAN/control
dpkg-deb -Zgzip --build deb files/apt/greeting.deb >/dev/null
cat deb/DEBIAN/control - >files/apt/Packages <<INDEX
Filename: ./greeting.deb
Size: $(wc -c <files/apt/greeting.deb)
SHA256: $(sha256sum <files/apt/greeting.deb | cut -c1-64)
INDEX

# The certificate is not for forged.test.
certify() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "$@" 2>/dev/null; }
certify -keyout ca-key.pem -out ca.pem -subj /CN=tests -addext keyUsage=keyCertSign
certify -keyout key.pem -out cert.pem -subj /CN=origin -CA ca.pem -CAkey ca-key.pem -addext basicConstraints=critical,CA:FALSE \
  -addext 'subjectAltName=DNS:a.test,DNS:*.a.test,DNS:b.test,DNS:git.test,DNS:registry.test,DNS:hidden.example'

echo "nameserver $ADDRESS" >resolv.conf
cat >dnsmasq.conf <<CONF
keep-in-foreground
user=root
pid-file=
no-resolv
no-hosts
bind-interfaces
listen-address=$ADDRESS
log-queries
log-facility=-
local=/#/
address=/test/$ADDRESS
address=/private.test/127.0.0.2
CONF

# Only the proxy knows hidden.example. Like most, it makes tunnels only to port 443.
echo "$ADDRESS hidden.example" >hosts
printf '%s\n' "Listen $ADDRESS" 'Port 3128' 'ConnectPort 443' 'BasicAuth me s.cret' >tinyproxy.conf

cat >nginx.conf <<CONF
daemon off; master_process off; pid nginx.pid; user root;
events { worker_connections 2048; }
http { server {
  listen $ADDRESS:80; listen $ADDRESS:443 ssl; listen $ADDRESS:8443 ssl;
  ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem;
  # The worker connects when its guest does, which in the lab then takes minutes to load certificates.
  client_header_timeout 1h;
  access_log access.log; root $PWD/files; sendfile on; types { text/html html; }
  rewrite ^/moved(/.*) https://git.test\$1 permanent;
  rewrite ^/away(/.*) https://private.test\$1 permanent;
  location = /who { return 200 "\$host \$http_authorization\n"; }
  location = /guarded { if (\$http_authorization != "Bearer ghp-5d1e8c0a") { return 401; } return 200 "admitted\n"; }
  # A registry that sends its clients to a private address: for the image itself, or for a token.
  location /v2/redirected/ { return 307 https://private.test/; }
  location /v2/tokens/ { add_header WWW-Authenticate 'Bearer realm="https://private.test/token"' always; return 401; }
  location ~ \.git/ {
    # The login is git:ghp-5d1e8c0a. No other host may be sent any.
    set \$login "\$host \$uri \$http_authorization";
    if (\$login ~ "^git.test /private/\S* (?!Basic Z2l0OmdocC01ZDFlOGMwYQ==)") { return 401; }
    if (\$login ~ "^a.test \S* Basic") { return 400; }
    include /etc/nginx/fastcgi_params; fastcgi_pass unix:$PWD/cgi;
    fastcgi_param SCRIPT_FILENAME $(git --exec-path)/git-http-backend; fastcgi_param PATH_INFO \$uri;
    fastcgi_param GIT_PROJECT_ROOT $PWD; fastcgi_param GIT_HTTP_EXPORT_ALL 1;
  }
} }
CONF
