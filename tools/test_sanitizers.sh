#!/usr/bin/env bash
# Runs the native engine's tests under AddressSanitizer and UBSan.
# Usage: test_sanitizers.sh PYTHON [PYTEST ARGUMENT...]
set -euo pipefail

export OPSCOPE_CXXFLAGS="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"
# Python is not built with the sanitizer, so its runtime must be loaded first, and with it the
# C++ library whose exceptions it intercepts.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD
# Python and torch never free some memory, and some tests crash or exhaust memory on purpose.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:handle_segv=0:detect_odr_violation=0

python=$1
shift
(($#)) || set -- tests/capture tests/check tests/devices tests/leaks/test_scan.py tests/log
"$python" -m opscope doctor --json | grep '"engine": "native"'
# The sanitizer holds freed memory back, so the test of the recorder's own memory is left out.
exec "$python" -m pytest -q -k "not python and not stays_flat" "$@"
