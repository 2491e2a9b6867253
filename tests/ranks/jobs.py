"""Start real jobs on loopback, and make large or damaged ones out of a real recording."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

from opscope.api.jobs import open_path
from opscope.log import contract

TRAINING = Path(__file__).with_name("training.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OPSCOPE_DEBUG": "1"}


def environment(**variables):
    return {**os.environ, **LOOPBACK, **{name: str(value) for name, value in variables.items()}}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(*args):
    """The arguments of a Python that starts two ranks."""
    where = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", 2, *where, *args]


def training_line(text):
    (number,) = [n for n, line in enumerate(TRAINING.read_text().splitlines(), 1) if text in line]
    return number


def main_parts(recording):
    """The folder of each rank's main process, in its last attempt."""
    readers = open_path(recording).readers
    return {attempt.rank: reader.paths[0] for attempt, reader in readers.items()}


def clone_job(folder, parts, hosts=1):
    """A recording whose rank N is a copy of `parts[N]`. None leaves a rank out."""
    folder.mkdir()
    shutil.copy(next(filter(None, parts)).parent / "recording.json", folder)
    for rank, part in enumerate(parts):
        if part:
            host = f"node{rank * hosts // len(parts)}"
            copy = shutil.copytree(part, folder / f"{host}-{rank + 2}")
            meta = json.loads((copy / "process.json").read_text())
            meta |= {"host": host, "pid": rank + 2, "parent_pid": 1}
            (copy / "process.json").write_text(json.dumps(meta))
            if (file := copy / contract.CHECKSUMS).exists():
                checksum = contract.page_checksums(json.dumps(meta).encode())
                file.write_text(
                    json.dumps(json.loads(file.read_text()) | {contract.META: checksum})
                )
            with open(copy / "definitions", "a") as file:
                claim = {"rank": rank, "world_size": len(parts)}
                print(json.dumps(["note", "rank", meta["begin_ns"], 0, claim]), file=file)
    return folder


def serious(result):
    return [finding for finding in result["findings"] if finding["severity"] != "advice"]
