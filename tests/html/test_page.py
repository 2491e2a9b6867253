"""Drive the pages in Chromium. Every test also checks for console errors and requests."""

import base64
import http.server
import re
import threading
import zlib

import pytest
from support import SHARED, cli, cli_here, line_of, needs_shared, python, write_program

import opscope
from opscope.analysis.options import Options
from opscope.analysis.results import Finding, Place, Related
from opscope.api.jobs import open_path
from opscope.api.reporting import analyse
from opscope.common.units import format_bytes
from opscope.report.html import render_page
from opscope.trace import model
from opscope.trace.sites import Frame, Site

expect = pytest.importorskip("playwright.sync_api").expect

LEAK = """
    import torch, opscope

    weight = torch.ones(256, 256)
    history = []
    opscope.mark("ready")
    for step in range(12):
        scores = torch.mm(torch.ones(1024, 256), weight)
        scores.mul_(2)
        print(scores.sum().item())
        password = "hunter2"
        history.append(scores)
        opscope.step()
"""
TRAINING = """
    import torch, opscope

    layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(8)]
    model = torch.nn.Sequential(*layers)
    for step in range(4):
        model(torch.ones(4096, 64)).sum().backward()
        opscope.step()
"""
# Each process is forked, so that torch is imported once.
RECORD = """
    import os, torch, opscope

    def record(name, source, **variables):
        if not os.fork():
            os.environ.update(variables)
            try:
                with opscope.record(name, job="test"):
                    exec(compile(source, os.path.abspath("program.py"), "exec"), {})
            finally:
                os._exit(0)
        os.wait()

    source = open("program.py").read()
    record("run.opscope", source)
    healthy = source.replace("history.append(scores)", "pass")
    record("job.opscope", healthy + "1 / 0", RANK="0", WORLD_SIZE="2")
    record("job.opscope", source, RANK="1", WORLD_SIZE="2")
    record("training.opscope", open("training.py").read())
    record("killed.opscope", source + "history.clear(); import os; os.kill(os.getpid(), 9)")
"""
MIB = 2**20


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leak")
    write_program(folder, LEAK)
    write_program(folder, TRAINING, "training.py")
    python(write_program(folder, RECORD, "record.py"), cwd=folder)
    return folder / "run.opscope"


@pytest.fixture(scope="module")
def leak_page(recording):
    page = recording.with_name("report.html")
    cli("report", recording, "--html", page, cwd=recording.parent)
    return page


def written(tmp_path, analysis, **limits):
    file = tmp_path / "page.html"
    file.write_text(render_page(analysis.report, analysis.overviews(**limits)), "utf-8")
    return file


def embedded(page):
    """All the data in a page, whether or not it is ever shown."""
    packs = re.findall(r'<script type="text/plain" id="[\w-]+">(.*?)</script>', page.read_text())
    return b"".join(zlib.decompress(base64.b64decode(pack)) for pack in packs)


@pytest.mark.parametrize("command", [["report"], ["diff", "--steps", "2,7"]])
def test_only_named_lines_are_embedded_and_none_without_source(recording, tmp_path, command):
    page, code = tmp_path / "page.html", "torch.mm(torch.ones(1024, 256), weight)"
    assert code in cli_here(*command, recording, "--html", page).stdout
    assert code.encode() in embedded(page) and b"hunter2" not in embedded(page)
    printed = cli_here(*command, recording, "--html", page, "--full", "--no-source").stdout
    assert f"program.py:{line_of(LEAK, code)}" in printed
    for line in filter(None, map(str.strip, LEAK.splitlines())):
        assert line not in printed and line.encode() not in embedded(page)


def test_it_opens_on_the_finding_whose_blocks_are_highlighted(show, leak_page, recording):
    view = show(leak_page)
    (leak,) = [f for f in opscope.load(recording).report().findings if f["kind"] == "leak"]
    finding = view.page.locator(".finding").first
    source = LEAK.splitlines()[leak["location"]["line"]].strip()
    expect(finding.locator(".excerpt .at")).to_contain_text(source)
    expect(finding.locator(".holder")).to_contain_text("history")
    expect(finding.locator(".remedy")).to_contain_text(leak["remedy"].replace("`", ""))
    assert view.legend()["Leak"] == format_bytes(len(leak["blocks"]) * MIB)
    highlighted = view.pixels("Memory", "finding")
    assert highlighted > 20_000

    finding.get_by_role("button").click()
    assert view.pixels("Memory", "finding") == 0
    view.page.keyboard.press("Enter")
    assert view.pixels("Memory", "finding") == highlighted
    view.card("Memory").get_by_role("button", name="Leak").click()
    assert view.pixels("Memory", "finding") == 0

    light = view.page.evaluate("getComputedStyle(document.body).backgroundColor")
    view.card("Memory").get_by_role("button", name="Leak").click()
    view.page.get_by_label("Switch between light and dark").click()
    assert view.page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert view.pixels("Memory", "finding") > 20_000


def test_zoom_and_pick_a_moment_and_a_block_with_the_pointer(show, leak_page):
    view = show(leak_page)
    mouse, memory = view.page.mouse, view.card("Memory")
    view.press("Memory", "Events")
    whole = view.pixels("Memory", "finding")
    box = memory.locator(".u-over").bounding_box()
    low = box["y"] + box["height"] - 5
    mouse.move(box["x"] + 0.7 * box["width"], low)
    mouse.down()
    mouse.move(box["x"] + 0.9 * box["width"], low, steps=3)
    mouse.up()
    expect(memory).to_contain_text("events in view")
    assert view.pixels("Memory", "finding") > 1.4 * whole  # a staircase has become its top steps
    expect(view.card("Block")).to_be_hidden()

    mouse.click(box["x"] + 0.5 * box["width"], low)
    expect(view.card("Live at this moment")).to_contain_text(re.compile("step (8|9|10) "))
    block = view.card("Block")
    expect(block).to_contain_text("float32 [1024, 256]")
    expect(block.locator(".stack").first).to_contain_text(f"program.py:{line_of(LEAK, 'torch.mm')}")
    assert block.locator(".what > span").all_inner_texts()[:4] == [
        *("allocated by aten::mm", "written by aten::mm"),
        *("updated by aten::mul_.Tensor", "read by aten::sum"),
    ]

    mouse.dblclick(box["x"] + 0.5 * box["width"], low)
    expect(memory).not_to_contain_text("in view")


def test_the_keyboard_alone_reaches_a_moment_a_branch_and_a_block(show, leak_page):
    view = show(leak_page)
    page, keys = view.page, view.page.keyboard

    def tab_to(selector):
        for _ in range(60):
            keys.press("Tab")
            if page.evaluate("wanted => document.activeElement.matches(wanted)", selector):
                return
        pytest.fail(f"Tab never reached {selector}")

    tab_to("[role=slider]")
    slider = page.get_by_role("slider")
    keys.press("Home")
    assert slider.get_attribute("aria-valuetext").startswith("0 B")
    keys.press("ArrowRight")
    assert slider.get_attribute("aria-valuenow") != "0"
    keys.press("p")
    # Twelve results, the last one's input, and the weight.
    assert slider.get_attribute("aria-valuetext").startswith("13.2 MiB")
    keys.press("+")
    expect(view.card("Memory")).to_contain_text("in view")

    tab_to(".flame canvas")
    for key in (*["ArrowDown"] * 3, "ArrowRight", "Enter"):  # two calls lead to the program
        keys.press(key)
    assert [row[:2] for row in view.rows("Live blocks")] == [["256.0 KiB", "float32 [256, 256]"]]
    tab_to("td button")
    keys.press("Enter")
    expect(view.card("Block")).to_contain_text("weight = torch.ones(256, 256)")
    keys.press("Escape")
    expect(view.card("Block")).to_be_hidden()
    expect(page.locator("td button")).to_be_focused()


def test_host_memory_has_a_curve_and_a_card_that_adds_up(show, leak_page, recording):
    view, host = show(leak_page), opscope.load(recording).report().host
    expect(view.card("Host memory")).to_contain_text(format_bytes(host.peak_resident_bytes))
    assert view.pixels("Host memory", "c0") > 300
    assert sum(view.amounts("Host memory at its peak")) == host.peak_resident_bytes


def test_a_typical_step_adds_up_however_it_is_divided(show, leak_page, recording):
    view, typical = show(leak_page), opscope.load(recording).report().step_time.typical_ns
    for division in ("Phase", "Activity", "Line"):
        view.press("A typical step", division)
        assert sum(view.amounts("A typical step")) == pytest.approx(typical, abs=20)
    expect(view.card("A typical step")).to_contain_text("torch.mm")


def test_tables_sort_and_search(show, leak_page):
    view = show(leak_page)
    view.press("Operators", "Calls")
    assert view.rows("Operators")[0][:2] == ["aten::ones", "13"]
    view.press("Operators", "Operator")
    names = [row[0] for row in view.rows("Operators")]
    assert len(names) > 3
    assert names == sorted(names)
    view.page.get_by_label("Search operators").fill("MM")
    ((name, calls, *_, allocated),) = view.rows("Operators")
    assert (name, calls, allocated) == ("aten::mm", "12", "12.0 MiB")
    view.press("Live at this moment", "Lines")
    assert [row[0] for row in view.rows("Live lines")] == ["13.0 MiB", "256.0 KiB"]


def test_a_comparison_names_the_line_that_grew(show, recording, tmp_path):
    cli_here("diff", recording, "--steps", "2,7", "--html", tmp_path / "diff.html")
    view = show(tmp_path / "diff.html")
    line, a, b, change, _ = view.rows("Changes")[0]
    assert f"program.py:{line_of(LEAK, 'torch.mm')}" in line
    assert (a, b, change) == ("3.0 MiB", "8.0 MiB", "+5.0 MiB")
    assert view.pixels("Memory", "c1") > 500
    expect(view.card("Aligned operators")).to_contain_text("0 only in A")


def test_a_finding_leads_to_its_rank(show, recording, tmp_path):
    cli_here("report", recording.with_name("job.opscope"), "--html", tmp_path / "page.html")
    view = show(tmp_path / "page.html")
    picker, peak = (
        view.page.get_by_role("combobox", name="Rank"),
        view.page.locator(".tile b").first,
    )
    expect(picker).to_have_value("1")
    expect(peak).to_have_text("13.2 MiB")
    assert view.pixels("Memory", "finding") > 20_000
    picker.select_option("0")
    expect(peak).to_have_text("3.2 MiB")
    assert view.pixels("Memory", "finding") == 0
    assert [row[1] for row in view.rows("Ranks")] == [
        "raised ZeroDivisionError",
        "finished · outlier",
    ]
    for words in ("Rank 0 died first", "Rank 1 peaks 10.0 MiB above", "peak: 13.2 MiB on cpu"):
        expect(view.card("Ranks")).to_contain_text(words)


OUT_OF_REACH = """() => [...document.querySelectorAll("button, select, input, h1, h2, .tile")]
  .filter((each) => !each.closest(".scroll") && each.checkVisibility())
  .filter((each) => each.getBoundingClientRect().right > innerWidth || each.offsetWidth < 10)
  .map((each) => each.outerHTML)"""


@pytest.mark.parametrize("command", [["report"], ["diff", "--steps", "2,7"]])
def test_nothing_is_out_of_reach_on_a_phone(show, recording, tmp_path, command):
    cli_here(*command, recording.with_name("job.opscope"), "--html", tmp_path / "page.html")
    view = show(tmp_path / "page.html")
    view.page.set_viewport_size({"width": 420, "height": 800})
    view.settle()
    assert view.page.evaluate(OUT_OF_REACH) == []
    assert view.page.evaluate("document.documentElement.scrollWidth") == 420


def test_a_chosen_change_is_drawn_over_the_timeline(show, recording, tmp_path):
    analysis = analyse(open_path(recording.with_name("training.opscope")), Options())
    view, best = show(written(tmp_path, analysis)), analysis.report.what_if[0]
    assert view.pixels("Memory", "good") == 0
    change = view.card("What if").get_by_role("button").first
    expect(change).to_contain_text(format_bytes(best.peak_allocated_bytes))
    change.click()
    assert view.pixels("Memory", "good") > 1000
    expect(view.card("What if")).to_contain_text(best.how.replace("`", ""))
    change.click()
    assert view.pixels("Memory", "good") == 0


def test_a_death_is_where_the_page_opens_and_is_marked(show, recording, tmp_path):
    cli_here("report", recording.with_name("killed.opscope"), "--html", tmp_path / "page.html")
    view = show(tmp_path / "page.html")
    # The weight and the last result are all that was left.
    assert view.page.get_by_role("slider").get_attribute("aria-valuetext").startswith("1.2 MiB")
    assert view.pixels("Memory", "error") > 500
    crash, leak = view.page.locator(".finding").all()[:2]
    expect(leak.locator(".body")).to_be_hidden()
    leak.get_by_role("button").click()
    expect(leak.locator(".body")).to_be_visible()
    expect(crash.locator(".body")).to_be_hidden()


def test_each_card_of_the_peak_adds_up_to_it(show, tmp_path):
    trace = model.Trace("test", features={"allocations", "stacks"})
    sites = [0] + [
        trace.sites.add(Site((Frame("/app/net.py", n),), f"part{n}.layer", f"scope{n % 9}"))
        for n in range(1, 60)
    ]
    sizes = [2 ** (n % 23) for n in range(20, 80)]
    categories = [trace.strings.add("kind" * (n % 11)) for n in range(60)]
    trace.blocks = model.Blocks(sizes, trace.strings.add("cpu"), site=sites, category=categories)
    analysis = analyse(trace, Options())
    analysis.report.devices["cpu"].lower_bound = True
    view = show(written(tmp_path, analysis))
    expect(view.page.locator(".tile b").first).to_have_text(f"at least {format_bytes(sum(sizes))}")
    for division in ("line", "module", "category", "scope"):
        amounts = view.amounts(f"The peak, by {division}")
        assert len(amounts) == 7 and sum(amounts) == sum(sizes)


def test_a_page_that_leaves_blocks_out_says_so_and_still_adds_up(show, random_trace, tmp_path):
    trace = random_trace(1, 30_000)
    view = show(written(tmp_path, analyse(trace, Options()), most_blocks=3000))
    expect(view.card("Memory")).to_contain_text("3,000 of 30,000 blocks are listed")
    blocks = trace.blocks
    view.page.get_by_role("slider").press("End")
    left = blocks.free_ns == model.NEVER
    assert view.legend() == {
        name: format_bytes(blocks.size[left & (blocks.category == trace.strings.find(name))].sum())
        for name in ("parameter", "activation", "cache")
    }
    expect(view.card("Live at this moment")).to_contain_text(f"in {left.sum():,} blocks")


def test_names_stay_text(show, tmp_path):
    name = "</script><img src=x onerror=console.error(1)><!--&amp;\udc80\u202e`<b>`"
    shown = name.replace("\udc80\u202e", r"\udc80\u202e")
    trace = model.Trace(name, path=name.replace("/", ""), caveats=[name], features={"accesses"})
    trace.processes = [model.Process(1)]
    text, frames = trace.strings.add(name), (Frame(name + ".py", 3, name),)
    site = trace.sites.add(Site(frames, name, name, name, frames))
    begin = 2**61 + 1
    trace.ops = model.Ops([begin], [begin + 9], text, site)
    trace.blocks = model.Blocks(
        [64], text, 2**64 - 255, begin + 1, begin + 4, site, site, 0, category=text, module=text
    )
    layout = trace.layouts.add(model.Layout(name, (2**62 + 1,), None))
    trace.accesses = model.Accesses([0], 0, 3, layout)
    trace.kernels = model.Kernels([begin], [begin + 5], text, device=text)
    trace.marks = model.Marks([begin + 2], text)
    analysis = analyse(trace, Options())
    analysis.report.findings = [
        Finding(
            **dict.fromkeys(("kind", "message", "holder", "remedy"), name),
            severity="error",
            location=Place(name, 1),
            related=[Related(name, name, 2)],
            evidence={name: [name, float("nan")]},
            blocks=[0],
        )
    ]
    view = show(written(tmp_path, analysis))
    view.page.locator("td button").first.click()
    block = view.card("Block")
    for exact in (f"{shown} [{2**62 + 1}]", "0xffffffffffffff01", "3 ns"):
        expect(block).to_contain_text(exact)
    expect(view.page.locator(".holder")).to_have_text(shown)
    assert view.rows("Operators")[0][0] == view.rows("Kernels")[0][0] == shown
    assert view.page.title() == f"{shown.replace('/', '')} - opscope"
    assert view.page.locator("img").count() == 0


def test_the_policy_stops_a_request_that_a_script_tries(show, tmp_path):
    trace, asked = model.Trace("empty"), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    view = show(written(tmp_path, analyse(trace, Options())))
    expect(view.card("Nothing to draw")).to_be_visible()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        view.page.evaluate("url => fetch(url, {mode: 'no-cors'}).catch(() => {})", url)
        server.shutdown()
    view.settle()
    assert not asked
    assert "Content Security Policy" in view.complaints[0]
    view.complaints.clear()


def test_a_failed_request_is_where_the_page_opens(show, tmp_path):
    trace = model.Trace("test", timed=False, features={"allocations", "segments"})
    device = trace.strings.add("cuda:0")
    trace.segments = model.Segments([8 * MIB], device, 8 * MIB, 1)
    trace.blocks = model.Blocks([6 * MIB, 2 * MIB], device, [8 * MIB, 14 * MIB], [2, 3], [4, 9])
    trace.ooms = model.Ooms([6], 7 * MIB, device)
    view = show(written(tmp_path, analyse(trace, Options())))
    assert view.pixels("Memory", "error") > 500
    title = "Segments at this moment"
    expect(view.card(title)).to_contain_text("8.0 MiB in 1 segment · 6.0 MiB free")
    used = view.pixels(title, "c0") + view.pixels(title, "finding")
    assert view.pixels(title, "free") / used == pytest.approx(3, rel=0.02)
    canvas = view.card(title).locator("canvas")
    canvas.click(position={"x": 50, "y": canvas.bounding_box()["height"] - 12})
    expect(view.card("Block")).to_contain_text("at 0xe00000")


@needs_shared
@pytest.mark.parametrize(
    ("name", "cards"),
    [
        ("torch-snapshot/cuda_windows_training.pickle", ["Memory", "Segments at this moment"]),
        ("torch-snapshot/npu_two_devices.pkl", ["Memory", "Segments at this moment"]),
        ("ascend/text_level1_rank0_ascend_pt", ["Memory", "Device time", "Kernels", "Operators"]),
        ("ascend/lone_op_summary", ["Device time", "Kernels"]),
        ("kineto/h100_bert_memory.json.gz", ["Memory", "Kernels", "Operators"]),
        ("kineto/two_ranks", ["Ranks", "Kernels"]),
        ("memscope/leaks.csv", ["Memory"]),
    ],
)
def test_other_tools_files_show_the_peaks_of_their_reports(show, tmp_path, name, cards):
    analysis = analyse(open_path(SHARED / "corpus" / name), Options())
    view = show(written(tmp_path, analysis))
    for title in cards:
        expect(view.card(title)).to_be_visible()
    picker = view.page.get_by_role("combobox", name="Device")
    for device, memory in analysis.report.devices.items():
        peak = format_bytes(memory.peak_allocated_bytes)
        if picker.count():
            picker.select_option(f"{device} · {peak}")
        view.page.get_by_role("slider").press("p")
        assert view.page.get_by_role("slider").get_attribute("aria-valuetext").startswith(peak)
