"""What holds the memory from before a recording, whatever the structure that it is in."""

from support import cli, python, write_program

import opscope

SERVER = """
    import atexit, functools, gc, logging, sys, numpy, torch, opscope
    from opscope.capture import lifecycle
    from opscope.capture.holders.existing import name_holders

    def kib(count):
        return torch.ones(count * 256)

    class Link:
        def __init__(self, rest, tensor):
            self.rest, self.tensor = rest, tensor

    class Exporter:
        def __init__(self):
            self.buffer = kib(3072)

        def close(self):
            pass

    @functools.cache
    def embed(number):
        return kib(64)

    class Server:
        def __init__(self):
            self.log = [{"output": kib(1)} for _ in range(5000)]
            self.sessions = {letter: [kib(64), kib(64)] for letter in "abcdefghijklmnopqrstuvwxyz"}
            self.weights = {"teacher": kib(512), "student": kib(256)}
            self.index = numpy.ones(2**22)
            self.total = sum(torch.ones((), requires_grad=True) * kib(128) for _ in range(8))
            self.first = functools.reduce(Link, (kib(1) for _ in range(2000)), None)

        def serve(self):
            with opscope.record(sys.argv[1]):
                name_holders(lifecycle.current)

    gc.disable()
    for number in range(32):
        embed(number)
    atexit.register(Exporter().close)
    atexit.register(id, kib(2560))
    logging.root.sample = kib(1536)
    ring = Link(None, kib(4096))
    ring.rest, ring = ring, None
    Server().serve()
"""


def test_each_structure_has_all_its_bytes(tmp_path):
    assert python(write_program(tmp_path, SERVER), tmp_path / "run").stderr == ""
    result = opscope.load(tmp_path / "run").report()
    held = {name: size // 1024 for name, size in result.devices["cpu"].by_category.items()}
    assert sum(size for name, size in held.items() if "Server.first" in name) == 2000
    expected = {
        "Server.log[*]": 5000,
        "Server.sessions[*]": 26 * 128,
        "Server.weights['teacher']": 512,
        "Server.total -> grad_fn": 1024,
        "embed -> lru_cache[*]": 2048,
        "logging.root.sample": 1536,
        "cycle (Link.rest -> Link) -> Link.tensor": 4096,
        "C code -> Exporter.buffer": 3072,
        "C code": 2560,
    }
    assert {path: held.get(f"held by {path}") for path in expected} == expected
    summary = cli("report", tmp_path / "run").stdout
    assert "Server.index 32.0 MiB" in summary
    assert summary.count("held by") == 8
