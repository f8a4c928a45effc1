#!/usr/bin/env bash
# Installs stock SGLang for the contract tests on a CPU, in a venv of its own. Usage: install_sglang.sh VENV
set -euo pipefail
venv=$1
"${PYTHON:-python3}" -m venv "$venv"
install=("$venv/bin/pip" install --quiet --no-compile)

"${install[@]}" torch==2.13.0
# What the server imports on a CPU. Its declared dependencies are CUDA builds.
"${install[@]}" IPython aiohttp blake3 dill einops fastapi jsonschema loguru meteorjson msgspec numpy \
  openai==2.8.0 packaging partial_json_parser pillow prometheus-client psutil pybase64 pydantic python-dateutil \
  python-multipart pyzmq requests scipy sentencepiece setproctitle soundfile tokenizers==0.23.2 tqdm \
  transformers==5.19.0 triton==3.9.0 uvicorn uvloop xxhash zstandard
"${install[@]}" --no-deps apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 gguf sglang==1.0.1 torchvision==0.28.0 \
  xgrammar==0.2.9

packages=$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
cp "$(dirname "$0")/sglang_on_cpu.py" "$packages"
echo 'import sglang_on_cpu' >"$packages/sglang_on_cpu.pth"

# Bytecode for what a server imports halves its start. Compiling every package would take longer than that saves.
"$venv/bin/python" -m compileall -qq -j0 "$packages/sglang/srt" || true
env -u PYTHONDONTWRITEBYTECODE SGLANG_USE_CPU_ENGINE=1 "$venv/bin/python" -W ignore -c \
  'import sglang.srt.entrypoints.http_server, sglang.srt.models.registry'
