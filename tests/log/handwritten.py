"""Writes a log word by word from docs/log-format.md, as threads that race with a reader would."""

import fcntl
import json
import struct

from opscope.log import contract
from opscope.log.contract import Kind

BEGIN_NS = 2**50
CHUNK = 512  # words


def pack(words):
    return struct.pack(f"<{len(words)}Q", *words)


class Log:
    """Each thread has a chunk of its own, and stores a record's first word last."""

    def __init__(self, folder, closing):
        self.folder, self.now, self.serial = folder, BEGIN_NS, 0
        self.live, self.volume = {}, 0
        meta = {"version": contract.VERSION, "pid": 1, "begin_ns": BEGIN_NS}
        (folder / contract.META).write_text(json.dumps(meta))
        (folder / contract.DEFINITIONS).write_text(
            '["device", 1, "cuda:0"]\n["op", 1, "aten::mm"]\n["label", 2, "ready"]\n'
        )
        (folder / contract.STEPS).touch()
        self._open = lambda name: closing(open(folder / name, "w+b", buffering=0))  # noqa: SIM115
        self.state = self._open(contract.STATE)
        fcntl.flock(self.state, fcntl.LOCK_EX)
        self.rotate()

    def put(self, position, words):
        self.file.seek(8 * position)
        self.file.write(pack(words))

    def rotate(self):
        if self.volume:  # the threads' chunks stay unsealed, as those of idle ones do
            self.put(self.size, [Kind.CHUNK << 56 | self.size // CHUNK << 24])
        self.volume += 1
        rows = [(n, 64, size, BEGIN_NS, 0, 0, 0, dev, 0, 0) for n, (size, dev) in self.live.items()]
        listed = pack([len(rows)]) + b"".join(contract.LIVE_ROW.pack(*row) for row in rows)
        checksum = contract.checksum(memoryview(listed).cast("Q"), self.volume)
        (self.folder / f"live.{self.volume}").write_bytes(pack([checksum]) + listed)
        self.file, self.size, self.places = self._open(f"events.{self.volume}"), 0, {}
        self.state.seek(0)
        first = max(self.volume - 2, 1)
        self.state.write(contract.STATE_ROW.pack(0, 0, 0, first, self.volume, *[0] * 8))
        for stem in ("events", "live"):
            (self.folder / f"{stem}.{first - 1}").unlink(missing_ok=True)

    def renew(self, thread):
        if thread in self.places:
            index, used = divmod(self.places[thread], CHUNK)
            self.file.seek(8 * (index * CHUNK + 2))
            words = memoryview(self.file.read(8 * (used - 2))).cast("Q")
            checksum = contract.checksum(words, self.volume << 32 | index)
            self.put(index * CHUNK + 1, [Kind.SEAL << 56 | len(words) << 36 | checksum])
        self.file.truncate(8 * (self.size + CHUNK))
        header = Kind.CHUNK << 56 | self.size // CHUNK << 24 | CHUNK
        self.put(self.size, [header, 0, Kind.THREAD << 56 | thread])
        self.places[thread], self.size = self.size + 3, self.size + CHUNK

    def write(self, thread, kind, payload, *more, before=(), midway=lambda: None):
        if self.places.get(thread, -1) % CHUNK >= CHUNK - 6:
            self.renew(thread)
        self.now += 1000
        first = kind << 56 | (self.now & 0xFFFF) << 40 | payload
        words, start = [*before, Kind.CLOCK << 56 | self.now >> 16, first], self.places[thread]
        self.places[thread] += len(words) + len(more)
        self.put(start + len(words), more)
        midway()
        self.put(start, words)

    def alloc(self, thread, size, device=0, **options):
        self.serial += 1
        more = [Kind.MORE << 56 | 64, *[Kind.DETAIL << 56 | 1] * device]
        before = [Kind.SERIAL << 56 | self.serial]
        self.write(thread, Kind.ALLOC, size, *more, before=before, **options)
        self.live[self.serial] = size, device

    def free(self, thread, serial):
        self.write(thread, Kind.FREE, serial)
        del self.live[serial]

    def levels(self):
        totals = {"cpu": 0, "cuda:0": 0}
        for size, device in self.live.values():
            totals["cuda:0" if device else "cpu"] += size
        return totals
