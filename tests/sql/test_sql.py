import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import cli, python

from opscope.common.errors import OpscopeError
from opscope.log.codes import Origin, Role
from opscope.trace import model
from opscope.trace.model import BEFORE, NEVER, Layout, Process, Trace
from opscope.trace.sites import Frame, Site
from opscope.trace.sql import Source, query, table, table_names

HOSTILE = "<b>'); DROP TABLE ops; --\x1b[2J\x9b\n名"


@pytest.fixture(scope="module")
def trace():
    trace = Trace("test", processes=[Process(pid=11, rank=0), Process(pid=12, state="died")])
    text = trace.strings.add
    torch_frame = Frame("/x/site-packages/torch/nn/linear.py", 9, "forward")
    user = (torch_frame, Frame("train.py", 5, "main"))
    forward = trace.sites.add(Site(user, "net.fc", "eval"))
    engine = torch_frame._replace(function="_engine_run_backward")
    stack = (engine, Frame("a\udcff\0.py", 7))
    backward = trace.sites.add(Site(stack, node="MmBackward0", forward=user))
    trace.ops = model.Ops(
        begin_ns=[10, 2**61 + 1, 15],
        end_ns=[14, NEVER, 16],
        name=[text("aten::mm"), text("aten::t"), text(HOSTILE)],
        site=[forward, backward, 0],
        process=[0, 0, 1],
    )
    layouts = [Layout("float32", (2, 3), (3, 1), 4, "cpu"), Layout("int64", (), None)]
    trace.accesses = model.Accesses(
        op=[0, 0, 1],
        block=[0, 1, -1],
        role=[Role.READ, Role.OUTPUT, Role.VIEW],
        layout=[*map(trace.layouts.add, layouts), 0],
    )
    trace.blocks = model.Blocks(
        size=[2**53 + 1, 24],
        device=text("cpu"),
        address=[2**64 - 1, 0],
        alloc_ns=[BEFORE, 12],
        free_ns=[NEVER, 30],
        site=forward,
        free_site=[0, backward],
        op=[-1, 0],
        origin=[Origin.EARLIER, Origin.ALLOCATED],
        category=[text("parameter"), 0],
        module=[text("net.head"), 0],
    )
    trace.steps = model.Steps(begin_ns=[5, 0], end_ns=[20, 50], number=[3, 8], process=[0, 1])
    trace.levels = model.Levels(time_ns=[1], device=text("cpu"), reserved=[0])
    return trace


def rows(trace, text):
    return list(query(Source(trace), text))


def test_names_are_decoded_and_unknowns_are_null(trace):
    assert rows(trace, "SELECT id, name, duration_ns, file, line, backward, step FROM ops") == [
        (0, "aten::mm", 4, "train.py", 5, None, 3),
        (1, "aten::t", None, "train.py", 5, "MmBackward0", None),
        (2, HOSTILE, 1, None, None, None, 8),
    ]
    assert rows(trace, "SELECT op, role, dtype, shape, strides, block_id FROM accesses") == [
        ("aten::mm", "read", "float32", [2, 3], [3, 1], 0),
        ("aten::mm", "output", "int64", [], None, 1),
        ("aten::t", "view", None, None, None, None),
    ]
    columns = "address, alloc_ns, free_ns, category, module, op, origin, free_line, step"
    assert rows(trace, f"SELECT {columns} FROM Blocks") == [
        (2**64 - 1, None, None, "parameter", "net.head", None, "earlier", None, None),
        (None, 12, 30, None, "net.fc", "aten::mm", "allocated", 5, 3),
    ]
    assert rows(trace, "SELECT allocated, reserved FROM levels") == [(None, 0)]
    assert rows(trace, "SELECT pid, rank, state FROM processes") == [
        (11, 0, "finished"),
        (12, None, "died"),
    ]


def test_stacks_join_on_site_id(trace):
    text = "SELECT f.forward, depth, f.file FROM ops JOIN frames f USING (site_id) WHERE ops.id = 1"
    assert sorted(rows(trace, text)) == [
        (False, 0, "/x/site-packages/torch/nn/linear.py"),
        (False, 1, "a\\udcff\\x00.py"),
        (True, 0, "/x/site-packages/torch/nn/linear.py"),
        (True, 1, "train.py"),
    ]


def test_the_manual_lists_every_column_of_every_table(trace):
    manual = (Path(__file__).parents[2] / "docs/sql.md").read_text()
    assert [name for (name,) in query(Source(trace), "SHOW TABLES")] == sorted(table_names())
    for name in table_names():
        (listed,) = re.findall(rf"^\| `{name}` \|[^|]*\|(.*)\|$", manual, re.MULTILINE)
        assert table(Source(trace), name).columns == ["id", *re.findall(r"`(\w+)`", listed)]
        assert len(table(Source(Trace("empty")), name)) == 0


def test_result(trace):
    result = query(Source(trace), "SELECT sum(size) AS total, count(*) FROM blocks")
    assert (len(result), result["total"].tolist()) == (1, [2**53 + 25])
    assert result.to_pandas()["total"].tolist() == [2**53 + 25]
    ops = table(Source(trace), "ops")
    assert ops["begin_ns"].tolist() == [10, 2**61 + 1, 15]
    assert ops["end_ns"].tolist() == [14, None, 16]
    assert [a[0] + b[0] for a, b in zip(ops, ops, strict=True)] == [0, 2, 4]
    assert "<b>" not in ops._repr_html_() and "&lt;b&gt;" in ops._repr_html_()
    assert all(line.isprintable() for line in repr(ops).split("\n"))
    assert repr(query(Source(trace), "FROM range(30)")).endswith("(first 20 of 30 rows)")
    with pytest.raises(KeyError, match="choose from id, name"):
        ops["nmae"]


def test_large_tables_agree_with_python():
    rng, trace = random.Random(0), Trace("test")
    names = [trace.strings.add(f"op{number}") for number in range(50)]
    chosen = rng.choices(names, k=250_000)
    trace.ops = model.Ops(begin_ns=np.arange(len(chosen)), name=chosen)
    counted = rows(trace, "SELECT name, count(*) FROM ops GROUP BY name")
    assert dict(counted) == Counter(trace.strings[name] for name in chosen)
    assert np.array_equal(table(Source(trace), "ops")["begin_ns"], trace.ops.begin_ns)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SELEC 1", "syntax error"),
        ("FROM operators", "no table operators: choose from ops"),
        ("FROM trace", "no table trace"),  # a Python variable is not a table
        ("SELECT nme FROM ops", '"name"'),
        ("SELECT name::INT FROM ops", "Conversion"),
        ("", "no rows"),
        ("COPY ops TO '{}'", "cannot use files"),
        ("FROM read_csv('{}')", "cannot use files"),
        ("SET enable_external_access = true", "locked"),
    ],
)
def test_mistakes_are_one_line(trace, tmp_path, text, message):
    with pytest.raises(OpscopeError, match=message) as caught:
        query(Source(trace), text.format(tmp_path / "rows.csv"))
    assert "\n" not in str(caught.value) and not list(tmp_path.iterdir())


def test_extensions_are_never_fetched(trace):
    names = ("autoinstall_known_extensions", "autoload_known_extensions", "enable_external_access")
    settings = ", ".join(f"current_setting('{name}')" for name in names)
    assert rows(trace, f"SELECT {settings}") == [(False, False, False)]


@pytest.fixture
def kernel_table(tmp_path):
    path = tmp_path / "kernel_details.csv"
    path.write_text(
        "Name,Type,Accelerator Core,Start Time(us),Duration(us)\n"
        "a\x1b[2J\x9b名,MatMul,AI_CORE,1750000000000000.001,2.5\n"
        "add,Add,AI_CORE,1750000000000009.002,1\n",
        "utf-8",
    )
    return path


def test_command(kernel_table):
    text = "SELECT name, begin_ns, duration_ns * 0.5 AS half, 'nan'::DOUBLE AS x FROM kernels"
    printed = cli("sql", kernel_table, text, "--json").stdout
    assert printed.isascii()
    assert json.loads(printed) == [
        {"name": "a\x1b[2J\x9b名", "begin_ns": 1750000000000000001, "half": 1250, "x": None},
        {"name": "add", "begin_ns": 1750000000000009002, "half": 500, "x": None},
    ]
    assert json.loads(cli("sql", kernel_table, "FROM ooms", "--json").stdout) == []
    assert len(cli("sql", kernel_table, "SELECT FROM", status=2).stderr.splitlines()) == 1


def test_command_needs_neither_torch_nor_pandas_nor_pyarrow(kernel_table):
    program = (
        "import sys; sys.modules.update(torch=None, pandas=None, pyarrow=None);"
        "from opscope.cli.main import main; sys.exit(main())"
    )
    done = python("-c", program, "sql", kernel_table, "SELECT name, duration_ns FROM kernels")
    assert done.stdout.splitlines() == [
        "name            duration_ns",
        "--------------  -----------",
        "a\\x1b[2J\\x9b名         2500",
        "add                    1000",
    ]
