#!/bin/sh
# What both Dockerfiles do once the toolchain's packages are in /opt/tvmci.
set -eu

python3 -m venv --without-pip /opt/tvmci
# Jobs get a read-only root, so they cannot cache bytecode. Some packages ship files that do not compile.
/opt/tvmci/bin/python3 -m compileall -qq -j 0 /opt/tvmci/lib || true

# The entrypoint names the user in these files. With no setuid program left, that gives no way to root.
find / -xdev -type f -perm /6000 -exec chmod ug-s {} +
mkdir -m 777 /user
for name in passwd group; do
    mv "/etc/$name" "/user/$name"
    ln -s "/user/$name" "/etc/$name"
done
