// The life of the picked block.

import type { Trace } from "../data";
import { button, type Child, card, el, facts, fill, note, swatch } from "../dom";
import { bytes, counted, duration, joined, number } from "../format";
import { lifeOf, usesOf } from "../memory";
import { folded, locationOf, originOf, stackOf, tensorOf } from "../names";
import type { Scene } from "../scene";
import { code, lineView } from "./code";

const ROLES = ["read by", "overwritten by", "updated by", "written by"];

/** For tooltips. */
export function blockSummary({ trace, memory }: Scene, block: number) {
  const { location, op, module } = originOf(trace, memory, memory.blocks.origin[block]);
  const size = `${bytes(memory.blocks.size[block])} block`;
  return el(
    "div",
    "summary",
    el("div", "", joined(size, tensorOf(trace, memory, block), op, module)),
    location.place && lineView(location),
  );
}

export function blockView(scene: Scene) {
  const { picks, signal } = scene;
  const panel = el("div", { class: "inspector", tabindex: -1 });
  let opener: Element | null = null;
  function render() {
    const { block } = picks.now;
    panel.hidden = block === null;
    fill(panel, block !== null && details(scene, block, close));
  }
  function close() {
    const inside = panel.contains(document.activeElement);
    picks.set({ block: null });
    if (inside && opener instanceof HTMLElement) opener.focus({ preventScroll: true });
  }
  picks.on(["grouping", "finding"], render);
  picks.on(["block"], () => {
    render();
    panel.scrollTop = 0;
    // Picked from a table, perhaps by keyboard: its details are far away in the order of tabs.
    if (!panel.hidden && document.activeElement?.closest("table")) {
      opener = document.activeElement;
      panel.focus({ preventScroll: true });
    }
  });
  addEventListener("keydown", ({ key }) => key === "Escape" && close(), { signal });
  render();
  return panel;
}

function details(scene: Scene, block: number, close: () => void) {
  const { trace, memory } = scene;
  const { blocks } = memory;
  const { site, op, category, module } = originOf(trace, memory, blocks.origin[block]);
  const { begin, end } = lifeOf(memory, block);
  const address = (BigInt(blocks.addressTop[block]) << 48n) + BigInt(blocks.address[block]);
  const tensor = tensorOf(trace, memory, block);
  const first = blocks.first[block];
  function zoom() {
    const { xs } = scene;
    const from = xs[Math.min(first, xs.length - 1)];
    const to = xs[first + blocks.length[block]] ?? scene.extent()[1];
    scene.zoomTo(from - (to - from) / 10, to + (to - from) / 10);
  }
  const allocated =
    begin === null ? "live before the trace began" : op ? "allocated by" : "allocated";
  return card(
    "Block",
    [
      el("b", "size", swatch(scene.colourOf(block)), bytes(blocks.size[block])),
      button("plain", zoom, "Zoom to its life"),
      button({ class: "plain", "aria-label": "Close" }, close, "✕"),
    ],
    facts([
      ["tensor", tensor && el("code", "", tensor)],
      ["category", category],
      ["module", module],
      ["scope", trace.strings[trace.sites.scope[site]]],
      ["bytes", joined(number(blocks.size[block]), address && `at 0x${address.toString(16)}`)],
      ["lived", trace.timed && begin !== null && end !== null && duration(end - begin)],
    ]),
    el(
      "ol",
      "life",
      event("born", allocated, op, begin !== null && scene.when(begin), siteView(trace, site)),
      usesView(scene, block),
      end === null
        ? event("alive", "not freed by the end", "", "")
        : event("freed", "freed", "", scene.when(end), siteView(trace, blocks.freeSite[block])),
    ),
    !trace.hasUses && note("This trace does not say which operators read and wrote a block."),
  );
}

function event(style: string, what: string, op: string, when: Child, ...more: Child[]) {
  const title = el("span", "", what, op && [" ", el("b", "", op)]);
  return el("li", style, el("div", "what", title, el("time", "", when)), more);
}

function usesView(scene: Scene, block: number) {
  const { trace, memory } = scene;
  const { uses, ops, tensors } = memory;
  const items = usesOf(memory, block).map((use) => {
    const [op, role] = [uses.op[use], uses.role[use]];
    const location = locationOf(trace, ops.site[op]);
    const node = trace.strings[trace.sites.node[ops.site[op]]];
    const name = trace.strings[ops.name[op]] + (node && ` in ${node}`);
    const line = location.place && lineView(location);
    return event(role ? "write" : "read", ROLES[role], name, scene.when(ops.time[op]), line);
  });
  const missing = tensors.uses[block] - items.length;
  if (missing) {
    items.splice(items.length / 2, 0, el("li", "gap", `${counted(missing, "use")} left out`));
  }
  return items;
}

function siteView(trace: Trace, site: number): Child {
  const { stack, forward, node } = trace.sites;
  const made = `in backward, ${trace.strings[node[site]]} of this forward call:`;
  return [
    stackView(trace, stack[site]),
    forward[site] > 0 && [note(made), stackView(trace, forward[site])],
  ];
}

function stackView(trace: Trace, call: number) {
  if (!call) return null;
  const all = stackOf(trace, call);
  const few = folded(trace, all).slice(0, 6);
  const list = el("div");
  let open = false;
  const toggle = button("link", () => show(!open));
  function show(everything: boolean) {
    open = everything;
    const frames = (open ? all : few).map((row) => trace.frames[row]);
    const rows = frames.map(({ place, name, code: text, owner }) => {
      const where = [el("span", "place", place), name && ` in ${name}`];
      return el("div", owner ? "frame library" : "frame", where, text && code(text));
    });
    fill(list, rows);
    fill(toggle, open ? "Fold the stack" : `Show all ${all.length} frames`);
  }
  show(false);
  return el("div", "stack", list, few.length < all.length && toggle);
}
