"""A typed note comes back as it was written, and one of another shape is left out."""

from dataclasses import dataclass, field
from typing import ClassVar

from opscope.capture.log_files import LogFiles
from opscope.log import reader
from opscope.log.notes import SiteRef
from opscope.trace.notes import notes_of


@dataclass
class Entry:
    span: tuple[int, int]
    made_site: SiteRef = None


@dataclass
class Cache:
    KIND: ClassVar[str] = "cache"
    size: int
    entries: list[Entry] = field(default_factory=list)

    def __post_init__(self):
        if self.size < 0:
            raise ValueError(self.size)


def test_notes_are_validated_and_their_sites_resolved(tmp_path):
    log = LogFiles(str(tmp_path), 2**20, print)
    log.write_meta({"pid": 1})
    log.define("string", 1, "train.py")
    log.define("frame", 1, 0, 1, 7, 1)
    log.define("site", 1, 1, 0, 0, 0, 0)
    log.write_note(Cache(3, [Entry((1, 2), made_site=1)]), 100, 1)
    for data in ({"size": "three"}, {"size": -1}, {}, {"size": 4, "newer_field": True}):
        log.define("note", "cache", 200, 0, data)
    log.define("note", "newer_kind", 300, 0, {"size": 5})
    log.close()

    trace = reader.read(log.folder)
    first, second = notes_of(trace, Cache)
    site = trace.sites[first.site]
    assert (first.time_ns, site.stack[0].line) == (100, 7)
    assert first.data == Cache(3, [Entry((1, 2), site)])
    assert second.data == Cache(4)
    assert notes_of(trace, Cache, process=1) == []
