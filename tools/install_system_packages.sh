#!/usr/bin/env bash
# Installs the programs that the tests need and pip cannot provide, where they are missing.
set -euo pipefail

missing=()
for program in g++ gdb chromium npm; do
    command -v "$program" >/dev/null || missing+=("$program")
done
[ ${#missing[@]} -eq 0 ] && exit 0

if ! command -v apt-get >/dev/null; then
    echo "The tests need these programs on PATH: ${missing[*]}" >&2
    exit 1
fi
as_root=$([ "$(id -u)" -eq 0 ] || echo sudo)
echo "Installing ${missing[*]}"
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
