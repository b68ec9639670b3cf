#!/usr/bin/env bash
# `ray up` runs this on every host, once the repository is in ~/outrider/source.
set -euo pipefail
cd ~/outrider

grep -q . api-key || { echo 'the API key file is empty' >&2; exit 1; }
chmod 600 api-key
test -x venv/bin/python || python3 -m venv venv
rm -rf source/build # what was compiled from another version of the source
venv/bin/python -m pip install --quiet --constraint source/constraints.txt ./source

# Ray runs each of its commands in a new shell that has read ~/.bashrc.
cat > environment <<'SETTINGS'
export PATH=~/outrider/venv/bin:$PATH
export RAY_USAGE_STATS_ENABLED=0
export RAY_worker_niceness=0
OUTRIDER_API_KEY=$(cat ~/outrider/api-key) && export OUTRIDER_API_KEY
SETTINGS
grep -qs outrider/environment ~/.bashrc || echo 'source ~/outrider/environment' >> ~/.bashrc
