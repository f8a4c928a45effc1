#!/usr/bin/env bash
# Python 3.12 with the newest megatron-core, for the trainer's tests. Usage: install_newest_megatron.sh FOLDER
set -euo pipefail
folder=$1
root=$(cd "$(dirname "$0")/../.." && pwd)
rm -rf "$folder"
micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
  python=3.12 pytorch-cpu=2.13.0 pip
"$folder/bin/pip" install --quiet --constraint <(grep -ivE '^(torch|megatron-core)==' "$root/constraints.txt") \
  megatron-core==0.21.0 hypothesis pytest --editable "$root"
