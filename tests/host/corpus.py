"""Programs whose host memory grows: some leak, and some have every reason to.

In a leak, `# <-` marks the line to report. `step()` is one training step, and `serve()` one request
of a program with no optimizer.
"""

import json
import textwrap
from typing import NamedTuple

from support import cli_here, line_of

KIB = 1024

PRELUDE = """\
import collections, ctypes, functools, gc, itertools, json, mmap, random, tempfile, threading
import numpy as np, torch
from torch.utils.data import DataLoader, Dataset

model = torch.nn.Linear(16, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]

def step():
    optimizer.zero_grad()
    loss = model(torch.randn(8, 16)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()

def serve():
    with torch.no_grad():
        return model(torch.randn(1, 16)).argmax().item()

def array(kib=256):
    return np.ones(kib * 128)

"""


class Leak(NamedTuple):
    source: str
    holder: str | None
    bytes_per_step: int | None


LEAKS = {
    "arrays": Leak(
        """
        history = []
        for _ in range(120):
            step()
            scores = array()
            history.append(scores)  # <-
        print(len(history), history[-1].mean())
        """,
        "history",
        256 * KIB,
    ),
    "a_function_s_dict_with_no_optimizer": Leak(
        """
        def main():
            by_request = {}
            for number in range(120):
                serve()
                by_request[f"request-{number}"] = array()  # <-
        main()
        """,
        "by_request",
        256 * KIB,
    ),
    "small_objects": Leak(
        """
        class Tracker:
            def __init__(self):
                self.events = []
            def note(self, number, loss):
                for index in range(400):
                    self.events.append({"step": number, "name": f"s-{index}", "loss": loss})  # <-
            def summary(self):
                return json.dumps(self.events)
        tracker = Tracker()
        for number in range(200):
            tracker.note(number, step())
        """,
        "tracker.events",
        100 * KIB,
    ),
    "lists_in_a_dict": Leak(
        """
        table = collections.defaultdict(list)
        for _ in range(100):
            step()
            for label in range(40):
                table[label].append(array(8))  # <-
        """,
        "table[*]",
        320 * KIB,
    ),
    "a_field_that_is_never_read": Leak(
        """
        records = []
        for _ in range(120):
            records.append({"loss": step(), "attention": array()})  # <-
        print(min(record["loss"] for record in records))
        """,
        "records",
        256 * KIB,
    ),
    "beside_results_and_a_cache": Leak(
        """
        tile = functools.lru_cache(maxsize=30)(lambda key: array(1024))
        results, debug = [], []
        for number in range(200):
            step()
            tile(number)
            results.append(array(64))
            debug.append(array(192))  # <-
        print(np.concatenate(results).sum())
        """,
        "debug",
        192 * KIB,
    ),
    "after_a_large_temporary": Leak(
        """
        print(array(300 * 1024).sum())
        kept = []
        for _ in range(120):
            step()
            scratch = array(8 * 1024) * 2
            kept.append(scratch[: 256 * 128].tobytes())  # <-
        """,
        "kept",
        256 * KIB,
    ),
    "views_of_large_arrays": Leak(
        """
        corners = []
        for _ in range(100):
            step()
            corners.append(array(512)[:4])  # <-
        """,
        "corners",
        512 * KIB,
    ),
    "once_an_epoch": Leak(
        """
        snapshots = []
        for epoch in range(8):
            for _ in range(25):
                step()
            snapshots.append(array(6400))  # <-
        """,
        "snapshots",
        256 * KIB,
    ),
    "after_training": Leak(
        """
        for _ in range(60):
            step()
        seen = []
        for _ in range(120):
            serve()
            seen.append(array())  # <-
        """,
        "seen",
        256 * KIB,
    ),
    "unbounded_cache": Leak(
        """
        @functools.cache  # <-
        def features(key):
            return array()
        for number in range(120):
            features(number).sum()
            step()
        """,
        "features",
        256 * KIB,
    ),
    "dict_cache_with_new_keys": Leak(
        """
        masks = {}
        def mask(key):
            if key not in masks:
                masks[key] = array()  # <-
            return masks[key]
        for _ in range(120):
            mask(step()).sum()
        """,
        "masks",
        256 * KIB,
    ),
    "cycle_over_a_stream": Leak(
        """
        batches = itertools.cycle(array() for _ in range(10**6))  # <-
        for _ in range(120):
            next(batches).sum()
            step()
        """,
        "batches",
        256 * KIB,
    ),
    "tee_with_a_branch_left_behind": Leak(
        """
        ahead, behind = itertools.tee(array(16) for _ in range(10**6))  # <-
        next(behind)
        for _ in range(120):
            for _ in range(16):
                next(ahead)
            step()
        """,
        "behind",
        256 * KIB,
    ),
    "a_library_s_registry": Leak(
        """
        for _ in range(120):
            step()
            threading._register_atexit(len, array())  # <-
        """,
        "_threading_atexits",
        256 * KIB,
    ),
    "log_records": Leak(
        """
        import logging, logging.handlers
        log = logging.getLogger("train")
        log.addHandler(logging.handlers.MemoryHandler(10**9))
        for _ in range(120):
            step()
            log.warning("outputs: %s", array())  # <-
        """,
        "log.handlers[*].buffer",
        256 * KIB,
    ),
    "an_extension_s_objects": Leak(
        """
        from PIL import Image
        losses, previews = [], []
        for _ in range(120):
            losses.append(step())
            image = Image.new("L", (512, 512), 7)
            previews.append(image)  # <-
        """,
        "previews",
        256 * KIB,
    ),
    "linked_objects": Leak(
        """
        class State:
            def __init__(self, previous):
                self.previous = previous
                self.observation = array()
        state = None
        for _ in range(120):
            step()
            state = State(state)  # <-
        """,
        "state.previous",
        256 * KIB,
    ),
    "cycles_with_the_collector_off": Leak(
        """
        class Batch:
            def __init__(self):
                self.pixels = array()
                self.owner = self  # <-
        gc.disable()
        for _ in range(120):
            step()
            Batch()
        """,
        "cycle",
        256 * KIB,
    ),
    "text_that_is_added_to": Leak(
        """
        def main():
            transcript = ""
            for _ in range(120):
                step()
                transcript += "x" * 2**18  # <-
        main()
        """,
        "transcript",
        256 * KIB,
    ),
    "malloc": Leak(
        """
        def decode(payload):
            address = libc.malloc(len(payload))  # <-
            ctypes.memmove(address, payload, len(payload))
        losses = []
        for _ in range(150):
            payload = random.randbytes(2**18)
            decode(payload)
            losses.append(serve())
        """,
        None,
        256 * KIB,
    ),
    "malloc_beside_a_native_temporary": Leak(
        """
        for _ in range(150):
            scratch = libc.malloc(2**21)
            address = libc.malloc(2**18)  # <-
            ctypes.memset(address, 1, 2**18)
            step()
            libc.free(scratch)
        """,
        None,
        256 * KIB,
    ),
    "anonymous_mappings": Leak(
        """
        libc.mmap.restype = ctypes.c_void_p
        for _ in range(150):
            address = libc.mmap(None, 2**18, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)  # <-
            ctypes.memset(address, 1, 2**18)
            step()
        """,
        None,
        256 * KIB,
    ),
    "on_a_thread": Leak(
        """
        answers = []
        def work():
            for _ in range(120):
                serve()
                answers.append(array())  # <-
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        """,
        "answers",
        256 * KIB,
    ),
    "in_a_worker": Leak(
        """
        class Clips(Dataset):
            def __init__(self):
                self.recent = []
            def __len__(self):
                return 400
            def __getitem__(self, index):
                clip = array(128)
                self.recent.append(clip)  # <-
                return clip[:4].copy()
        for batch in DataLoader(Clips(), batch_size=2, num_workers=1):
            step()
        """,
        "recent",
        256 * KIB,
    ),
    "a_list_that_workers_copy": Leak(
        """
        class Captions(Dataset):
            def __init__(self):
                self.rows = [f"{number:0200}" for number in range(200_000)]  # <-
            def __len__(self):
                return len(self.rows) // 4
            def __getitem__(self, index):
                return len(self.rows[4 * index])
        captions = Captions()
        for batch in DataLoader(captions, batch_size=500, num_workers=2, shuffle=True):
            step()
        """,
        "captions.rows",
        None,
    ),
    "a_data_frame_that_is_added_to": Leak(
        """
        import pandas as pd
        log = pd.DataFrame()
        for i in range(100):
            rows = pd.DataFrame({"a": array(), "b": array()})
            log = pd.concat([log, rows])  # <-
            step()
        print(len(log))
        """,
        "log",
        768 * KIB,  # two columns and the index
    ),
    "a_queue_that_nothing_drains": Leak(
        """
        import queue
        class Monitor:
            def __init__(self):
                self.events = queue.Queue()
            def publish(self, x):
                self.events.put(x)  # <-
        m = Monitor()
        for i in range(150):
            m.publish(array()); step()
        print(m.events.qsize())
        """,
        "events",
        256 * KIB,
    ),
    "in_a_generator_with_no_name": Leak(
        """
        def stream():
            emitted = []
            while True:
                x = array()
                emitted.append(x)  # <-
                yield x
        for x in itertools.islice(stream(), 150):
            step()
        """,
        "emitted",
        256 * KIB,
    ),
    "exceptions": Leak(
        """
        def decode(i):
            raw = array()
            raise ValueError(f"bad {i}")
        failures = []
        for i in range(150):
            try:
                decode(i)
            except ValueError as error:
                failures.append(error)  # <-
            step()
        print(f"{len(failures)} failures")
        """,
        "failures",
        256 * KIB,
    ),
    "a_library_loaded_by_hand": Leak(
        """
        class Codec:
            def __init__(self):
                self.lib = ctypes.CDLL(None)
                self.lib.strdup.restype = ctypes.c_char_p
            def version(self):
                return self.lib.getpid()
            def decode(self, data):
                return self.lib.strdup(data)  # <-
        codec = Codec()
        for i in range(150):
            text = codec.decode(b"x" * 2**18); serve()
        print(codec.version())
        """,
        None,
        256 * KIB,
    ),
    "finalizers": Leak(
        """
        import weakref
        class Job:
            def __init__(self):
                self.data = array()
                weakref.finalize(self, self.close)  # <-
            def close(self): pass
        for i in range(150):
            Job(); serve()
        """,
        "_registry",
        256 * KIB,
    ),
}

HEALTHY = {
    "closed_figures": """
        import matplotlib; matplotlib.use("Agg")
        import matplotlib.pyplot as plt
        for i in range(120):
            step()
            if i % 3 == 0:
                fig, ax = plt.subplots(figsize=(6, 3))
                ax.plot(np.arange(256))
                fig.savefig(tempfile.TemporaryFile())
                plt.close(fig)
    """,
    "an_object_that_is_pickled": """
        import pickle
        class Results:
            def __init__(self): self.rows = []
            def add(self, r): self.rows.append(r)
        results = Results()
        for i in range(150):
            results.add(array()); serve()
        pickle.dump(results, tempfile.TemporaryFile())
    """,
    "a_dict_that_is_read_whole": """
        def evaluate():
            out = {"emb": [], "ids": []}
            for i in range(150):
                out["emb"].append(array()); out["ids"].append(serve())
            return out
        merged = {k: np.stack(v) for k, v in evaluate().items()}
    """,
    "native_memory_freed_after_the_loop": """
        blocks = []
        for i in range(150):
            p = libc.malloc(2**18); ctypes.memset(p, 1, 2**18); blocks.append(p); serve()
        for p in blocks: libc.free(p)
    """,
    "a_data_set_s_cache_in_its_first_epoch": """
        class Cached(Dataset):
            def __init__(self): self.cache = {}
            def __len__(self): return 150
            def __getitem__(self, i):
                if i not in self.cache: self.cache[i] = array()
                return self.cache[i][:4].copy()
        for b in DataLoader(Cached()): step()
    """,
    "ring_buffer": """
        class Memory:
            def __init__(self, capacity): self.capacity, self.items, self.at = capacity, [], 0
            def push(self, x):
                if len(self.items) < self.capacity: self.items.append(None)
                self.items[self.at] = x
                self.at = (self.at + 1) % self.capacity
        m = Memory(1000)
        for i in range(150):
            m.push(array()); step()
    """,
    "list_with_a_cap": """
        examples = []
        for i in range(150):
            if len(examples) < 500:
                examples.append(array())
            step()
    """,
    "compiling": """
        f = torch.compile(lambda x, n: (x * n).sum(), backend="aot_eager", dynamic=False)
        torch._dynamo.config.recompile_limit = 64
        for i in range(12):
            f(torch.ones(i + 1), 2); step()
    """,
    "warm_up": """
        tables = []
        for number in range(150):
            if number < 8:
                tables.append(array(4096))
            step()
    """,
    "imports": """
        import importlib
        for name in "asyncio jinja2 PIL.Image yaml rich tornado.web networkx duckdb".split():
            importlib.import_module(name)
            step()
    """,
    "cache_below_its_bound": """
        tile = functools.lru_cache(maxsize=500)(lambda key: array())
        for number in range(120):
            tile(number)
            step()
    """,
    "deque_below_its_bound": """
        recent = collections.deque(maxlen=1000)
        for _ in range(120):
            recent.append(array())
            step()
    """,
    "list_with_eviction": """
        recent = []
        for _ in range(120):
            recent.append(array())
            if len(recent) > 1000:
                recent.pop(0)
            step()
    """,
    "cache_of_a_data_set": """
        decoded = {}
        def load(index):
            if index not in decoded:
                decoded[index] = array()
            return decoded[index]
        for epoch in range(2):
            for index in range(120):
                load(index)
                step()
    """,
    "cache_that_saturates": """
        @functools.cache
        def load(index):
            return array()
        random.seed(0)
        for _ in range(240):
            load(random.randrange(150))
            step()
    """,
    "cycle_over_a_short_loader": """
        batches = itertools.cycle(array() for _ in range(120))
        for _ in range(150):
            next(batches)
            step()
    """,
    "buffer_that_is_touched_as_it_fills": """
        replay = np.zeros((1000, 2**15))
        for number in range(150):
            replay[number] = step()
    """,
    "replay_that_is_sampled": """
        class Replay:
            def __init__(self):
                self.items = []
            def push(self, item):
                self.items.append(item)
            def draw(self):
                return self.items[random.randrange(len(self.items))]
        replay = Replay()
        for _ in range(150):
            replay.push(array())
            replay.draw()
            step()
    """,
    "mapped_file": """
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(150 * 2**19)
            rows = np.memmap(file.name, np.uint8, "r", shape=(150, 2**19))
            for row in rows:
                row.sum()
                step()
    """,
    "results_that_are_returned": """
        def embed():
            vectors = []
            for _ in range(150):
                serve()
                vectors.append(array())
            return vectors
        print(np.stack(embed()).shape)
    """,
    "results_that_are_looked_up_later": """
        index = {}
        for number in range(150):
            serve()
            index[number] = array()
        for query in (3, 40):
            print(index.get(query).sum())
    """,
    "results_in_a_comprehension": """
        vectors = [array() + serve() for _ in range(150)]
        print(np.stack(vectors).shape)
    """,
    "results_that_are_concatenated": """
        scores = np.zeros(0)
        for _ in range(100):
            scores = np.concatenate([scores, array() + serve()])
        print(scores.mean())
    """,
    "cleared_each_epoch": """
        outputs = []
        for epoch in range(3):
            outputs.clear()
            for _ in range(60):
                outputs.append(array(512))
                step()
    """,
    "cycles_that_are_collected": """
        for number in range(200):
            batch = {"pixels": array(512)}
            batch["self"] = batch
            step()
            if number % 40 == 0:
                gc.collect()
    """,
    "database_in_memory": """
        import sqlite3
        database = sqlite3.connect(":memory:")
        database.execute("CREATE TABLE vectors (data)")
        for _ in range(150):
            serve()
            database.execute("INSERT INTO vectors VALUES (?)", [array().tobytes()])
        print(database.execute("SELECT count(*) FROM vectors").fetchone())
    """,
    "archive_in_memory": """
        import io
        archive = io.BytesIO()
        for _ in range(150):
            serve()
            archive.write(array().tobytes())
        print(len(archive.getvalue()))
    """,
    "plans_for_new_shapes": """
        convolution = torch.nn.Conv2d(16, 16, 3)
        for width in range(20, 170):
            convolution(torch.ones(2, 16, 20, width)).sum().backward()
            step()
    """,
    "large_temporaries": """
        random.seed(0)
        for _ in range(150):
            scratch = array(random.randrange(1, 20_000))
            step()
    """,
    "workers_over_an_array": """
        class Captions(Dataset):
            def __init__(self):
                self.rows = np.ones((200_000, 200), np.uint8)
                self.unread = [f"{number:0200}" for number in range(200_000)]
            def __len__(self):
                return len(self.rows) // 4
            def __getitem__(self, index):
                return int(self.rows[4 * index, 0])
        for batch in DataLoader(Captions(), batch_size=500, num_workers=2, shuffle=True):
            step()
    """,
}

# These are the business of the passes on tensors, and must not be reported twice.
TENSOR_LEAKS = {
    "tensors": """
        kept = []
        for _ in range(120):
            step()
            kept.append(torch.ones(2**16))
    """,
    "arrays_over_tensors": """
        kept = []
        for _ in range(120):
            step()
            kept.append(torch.ones(2**16).numpy())
    """,
    "tensors_over_arrays": """
        kept = []
        for _ in range(120):
            step()
            kept.append(torch.from_numpy(array()).mul_(2))
    """,
    "graph_nodes": """
        total = 0
        for _ in range(150):
            loss = model.bias
            for _ in range(400):
                loss = loss.neg()
            loss = loss.sum()
            loss.backward()
            optimizer.step()
            total += loss
    """,
}

SOURCES = {name: leak.source for name, leak in LEAKS.items()} | HEALTHY | TENSOR_LEAKS

# The usual run of the tests has these, and tests/libraries the rest.
CORE = (
    *("arrays", "small_objects", "a_function_s_dict_with_no_optimizer", "cycle_over_a_stream"),
    *("dict_cache_with_new_keys", "malloc", "a_list_that_workers_copy"),
    *("warm_up", "deque_below_its_bound", "cache_of_a_data_set", "mapped_file"),
    *("results_that_are_returned", "arrays_over_tensors"),
)


def program(source):
    return PRELUDE + textwrap.dedent(source).lstrip("\n")


def alarms(recording, *options):
    return [f for f in report_of(recording, *options)["findings"] if f["severity"] != "advice"]


def report_of(recording, *options):
    return json.loads(cli_here("report", recording, "--json", *options).stdout)


def check(recording, name):
    """A leak has its line, holder and rate. Tensors are reported once, and the rest not at all."""
    if name in TENSOR_LEAKS:
        kinds = [finding["kind"] for finding in report_of(recording)["findings"]]
        assert [kind for kind in kinds if kind.endswith(("leak", "growth"))] == ["leak"], kinds
    elif name in HEALTHY:
        found = [finding for finding in alarms(recording) if finding["kind"] != "recompile"]
        assert not found, found
    else:
        leak, (finding,) = LEAKS[name], alarms(recording)
        assert finding["kind"] == "host_leak", finding
        assert finding["location"]["line"] == line_of(program(leak.source), "# <-"), finding
        assert leak.holder in finding["holder"] if leak.holder else not finding["holder"], finding
        if leak.bytes_per_step:
            assert abs(finding["bytes_per_step"] / leak.bytes_per_step - 1) < 0.2, finding
