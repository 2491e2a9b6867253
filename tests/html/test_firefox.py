"""The page in an ordinary Firefox, which Playwright cannot drive: this speaks WebDriver BiDi."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support import cli_here

pytestmark = pytest.mark.libraries

RECORDING = Path(__file__).parents[1] / "log" / "recordings" / "v1_leak_and_waste"
OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}

CHOOSE_THE_SECOND_FINDING = """(async () => {
  const drawn = async () => {
    for (let frame = 0; frame < 4; frame++) await new Promise(requestAnimationFrame);
  };
  while (!document.querySelector("main canvas, body > .note")) await drawn();
  await drawn();
  const view = () => ({
    open: [...document.querySelectorAll(".finding .body")].findIndex((b) => b.checkVisibility()),
    picture: document.querySelector("main canvas").toDataURL(),
  });
  const before = view();
  document.querySelectorAll(".finding .head")[1].click();
  await drawn();
  const after = view();
  return JSON.stringify([before.open, after.open, before.picture !== after.picture]);
})()"""


@pytest.fixture
def address(tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on PATH")
    (profile := tmp_path / "profile").mkdir()
    preferences = (f'user_pref("{key}", {json.dumps(value)});' for key, value in OFFLINE.items())
    (profile / "user.js").write_text("\n".join(preferences))
    command = [program, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as firefox:
        try:
            yield next(line.split()[-1] for line in firefox.stderr if "BiDi listening" in line)
        finally:
            firefox.terminate()


async def evaluate(address, page, expression):
    """Its result, and all that the page logged."""
    websocket = pytest.importorskip("tornado.websocket")
    connection, logged = await websocket.websocket_connect(f"{address}/session"), []

    async def call(method, **params):
        await connection.write_message(json.dumps({"id": 1, "method": method, "params": params}))
        while (reply := json.loads(await connection.read_message()))["type"] == "event":
            logged.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    await call("session.new", capabilities={})
    tab = (await call("browsingContext.create", type="tab"))["context"]
    await call("session.subscribe", events=["log.entryAdded"], contexts=[tab])
    await call("browsingContext.navigate", context=tab, url=page.as_uri(), wait="complete")
    result = await call(
        "script.evaluate", expression=expression, target={"context": tab}, awaitPromise=True
    )
    connection.close()
    assert result["type"] == "success", result
    return json.loads(result["result"]["value"]), logged


def test_the_page_draws_and_follows_a_chosen_finding(address, tmp_path):
    cli_here("report", RECORDING, "--html", page := tmp_path / "page.html")
    work = asyncio.wait_for(evaluate(address, page, CHOOSE_THE_SECOND_FINDING), 180)
    assert asyncio.run(work) == ([0, 1, True], [])
