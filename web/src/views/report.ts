// The page for one run: it puts the views together for the chosen rank and device.

import type { Device, Overview, ReportPage, Trace } from "../data";
import { card, el, fill, note, picker } from "../dom";
import { bytes, counted, duration, joined } from "../format";
import { Scene } from "../scene";
import { Store } from "../store";
import { unpack } from "../unpack";
import { activityView } from "./activity";
import { blockView } from "./block";
import { whatIfView } from "./changes";
import { kernelsView, operatorsView } from "./costs";
import { hostView, stepMemoryView } from "./curves";
import { masthead } from "./masthead";
import { momentView } from "./moment";
import { peakView, stepTimeView, tilesView } from "./peak";
import { ranksView } from "./ranks";
import { segmentsView } from "./segments";
import { timelineView } from "./timeline";
import { type Chosen, verdictView } from "./verdict";

export async function showReport(page: ReportPage) {
  const [worst] = page.findings;
  // These are about all that was live, which shows better in its bands than as one highlight.
  const highlight = worst && !["oom", "crash"].includes(worst.kind);
  const chosen = new Store<Chosen>({ finding: highlight ? 0 : null });
  const [rankPicker, devicePicker, summary, inspector] = [1, 2, 3, 4].map(() => el("div", "slot"));
  const main = el("main");
  const open = { index: -1, trace: null as Trace | null, device: null as Device | null };
  let scene: Scene | null = null;
  let views = new AbortController();
  let requests = 0;

  function showDevice(trace: Trace, device: Device | null) {
    views.abort();
    views = new AbortController();
    const { signal } = views;
    open.device = device;
    scene = device?.memory ? new Scene(trace, device.memory, page.findings, signal) : null;
    scene?.picks.set(chosen.now);
    const at = device ? trace.devices.indexOf(device) : 0;
    const names = trace.devices.map(({ name, peak }) =>
      joined(name, peak && bytes(peak.allocated)),
    );
    keepFocus(
      devicePicker,
      picker("Device", names, at, (i) => showDevice(trace, trace.devices[i])),
    );
    fill(summary, peakView(device, trace.host), trace.stepTime && stepTimeView(trace.stepTime));
    fill(inspector, scene && blockView(scene));
    const host = trace.host && hostView(trace.host, signal);
    const hostFirst = worst?.device === "host";
    fill(
      main,
      hostFirst && host,
      device && tilesView(device),
      scene && timelineView(scene),
      scene && device && whatIfView(scene, device.whatIf),
      device?.stepMemory && stepMemoryView(device.stepMemory, signal),
      scene && segmentsView(scene),
      scene && momentView(scene),
      !hostFirst && host,
      device?.time && [activityView(device.time, signal), kernelsView(device.time)],
      operatorsView(trace),
    );
    if (!main.childElementCount) {
      fill(main, card("Nothing to draw", null, note("It holds no memory, operators or kernels.")));
    }
  }

  /** Stays on the device in view, unless `wanted` gives another. */
  async function showTrace(index: number, wanted?: (trace: Trace) => Device | undefined) {
    const request = ++requests;
    const held = index === open.index && open.trace;
    const trace = held || (await openTrace(index));
    if (request !== requests) return;
    Object.assign(open, { index, trace });
    const ranks = page.traces.map(String);
    keepFocus(rankPicker, picker("Rank", ranks, index, showTrace));
    const same = trace.devices.find(({ name }) => name === open.device?.name);
    const device = wanted?.(trace) ?? same ?? trace.devices[0] ?? null;
    if (!held || device !== open.device) showDevice(trace, device);
  }

  /** Goes to a rank and a device that have the chosen finding. */
  async function followFinding() {
    scene?.picks.set({ ...chosen.now, hidden: [] });
    const finding = chosen.now.finding ?? (worst && !open.trace ? 0 : null);
    if (finding === null) return showTrace(Math.max(open.index, 0));
    const { ranks, device: inJob } = page.findings[finding];
    const device = inJob?.replace(/ \(.*/, ""); // a rank calls `cuda:0 (node1)` by its plain name
    const hasIt = page.traces.map((rank) => rank !== null && ranks.includes(rank));
    const index = hasIt[open.index] || !hasIt.includes(true) ? open.index : hasIt.indexOf(true);
    await showTrace(
      Math.max(index, 0),
      ({ devices }) =>
        devices.find(({ memory }) => memory?.highlights[finding].length) ??
        devices.find(({ name }) => name === inJob || name === device),
    );
    scene?.goToFinding(finding);
  }

  const figures = el("div", "figures", ranksView(page, showTrace), summary);
  const verdict = el("div", "verdict", verdictView(page, chosen), figures);
  document.body.append(
    masthead(page.name, details(page), rankPicker, devicePicker),
    el(
      "div",
      page.findings.length ? "columns" : "columns quiet",
      el("aside", "", verdict, inspector),
      main,
    ),
  );
  chosen.on(["finding"], followFinding);
  await followFinding();
}

async function openTrace(index: number): Promise<Trace> {
  const overview = await unpack<Overview>(`trace-${index}`);
  return { ...overview, ...overview.catalogue };
}

function keepFocus(slot: HTMLElement, control: HTMLElement | null) {
  const focused = slot.contains(document.activeElement);
  fill(slot, control);
  if (focused) slot.querySelector("select")?.focus();
}

function details({ counts, ranks, state, format, duration: ns }: ReportPage) {
  const amounts = {
    rank: ranks.length,
    step: counts.steps,
    operator: counts.ops,
    allocation: counts.allocations,
    kernel: counts.kernels,
  };
  const parts = Object.entries(amounts).map(([noun, count]) => count && counted(count, noun));
  return [
    joined(format !== "opscope" && format, ...parts, ns && duration(ns)),
    state && el("span", "badge warning", state),
  ];
}
