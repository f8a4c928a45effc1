#!/usr/bin/env bash
# The environments' packages, in venvs that see the main one's packages and replace only those that conflict.
# Usage: install_environments.sh MAIN_VENV FOLDER
set -euo pipefail
main=$(cd "$1" && pwd)
folder=$2
root=$(cd "$(dirname "$0")/../.." && pwd)
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

install() {
  "$main/bin/python" -m venv "$1"
  "$main/bin/python" -c "$packages" > "$("$1/bin/python" -c "$packages")/main_venv.pth"
  {
    grep -ivE '^(anyio|httpcore2|httpx2?|mcp|mcp-types|tomlkit)==' "$root/constraints.txt"
    printf '%s\n' fastmcp==3.4.18 gradio==6.34.0 openenv==0.10.0 reasoning-gym==0.1.25 verifiers==0.4.0
  } > "$1/constraints.txt"
  "$1/bin/pip" install --quiet --no-warn-conflicts --constraint "$1/constraints.txt" --editable "$root[$2]"
}

rm -rf "$folder"
install "$folder" reasoning-gym,verifiers
install "$folder/openenv" openenv # Its mcp conflicts with verifiers'. The tests run only the server from here.
