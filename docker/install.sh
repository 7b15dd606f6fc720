#!/bin/sh
# Install one image's pinned packages and trtready into a new environment: install.sh ci|gpu FOLDER
set -eu
here=$(dirname "$0")
python3 -m venv "$2"
"$2/bin/pip" install --no-cache-dir --no-deps --requirement "$here/$1.txt"
"$2/bin/pip" install --no-cache-dir --no-deps "$here/.."
