// The stacked chart of a device's memory, with its legend and controls.

import type uPlot from "uplot";
import { axis, bytesAxis, chart, LEFT, RIGHT, stepped, WHOLE_NUMBERS } from "../chart";
import { button, card, checkbox, choice, el, fill, note } from "../dom";
import { bytes, capital, counted, duration, number, timeTicks } from "../format";
import { rowAt } from "../memory";
import type { Picks, Scene } from "../scene";
import { colour } from "../theme";
import { annotate, HEADROOM } from "./annotations";
import { listen, zoom } from "./gestures";
import { legendView } from "./legend";
import { lifetimesView } from "./lifetimes";
import { MOST_LAYERS, Stacking } from "./stacking";

const HELP =
  "Click to pick a moment and a block. Drag or Ctrl-scroll to zoom; double-click to reset. " +
  "Keys: ← → move, + − zoom, 0 resets, P goes to the peak.";

export function timelineView(scene: Scene) {
  const { picks } = scene;
  const stacking = new Stacking(scene);
  picks.show(["grouping", "finding"], () => stacking.regroup());

  const parent = el("div", { class: "chart", tabindex: 0, role: "slider" });
  parent.setAttribute("aria-label", "Moment on the memory timeline");
  const plot = chart(parent, options(scene, stacking), scene.signal, refresh);
  listen(scene, stacking, plot, parent);

  function refresh() {
    const [from, to] = picks.now.range;
    const columns = Math.max(plot.width - LEFT - RIGHT, 1);
    stacking.resample(columns);
    const { moments, tops } = stacking;
    // A last point closes the last column's step.
    const closed = (value: (x: number) => number | null) =>
      Array.from({ length: columns + 1 }, (_, x) => value(Math.min(x, columns - 1)));
    const reserved =
      picks.now.reserved && !picks.now.hidden.length ? scene.memory.moments.reserved : null;
    const filled = Array.from({ length: MOST_LAYERS }, (_, layer) => {
      const [top, floor] = [tops[layer], tops[layer - 1]];
      const seen = top?.some((height, x) => height > (floor?.[x] ?? 0));
      return closed((x) => (seen ? top[x] : null));
    });
    plot.setData([
      Array.from({ length: columns + 1 }, (_, x) => from + ((to - from) * x) / columns),
      closed((x) => reserved?.[moments[x]] || null),
      ...filled.reverse(),
    ]);
  }
  picks.on(["grouping", "finding", "range", "reserved", "hidden"], refresh);
  picks.on(["moment", "block", "whatIf"], () => plot.redraw(false));
  picks.show(["moment"], () => describeMoment(scene, parent));

  return card(
    "Memory",
    controls(scene),
    parent,
    lifetimesView(scene, stacking),
    legendView(scene, stacking),
    note(HELP),
    omissions(scene).map((text) => el("p", "caveat", text)),
  );
}

function options(scene: Scene, stacking: Stacking): Omit<uPlot.Options, "width"> {
  const faded = () => stacking.prominent && !scene.picks.now.hidden.includes(0);
  const area = { paths: stepped, points: { show: false }, width: 0 };
  const layerSeries = (layer: number): uPlot.Series => ({
    ...area,
    fill: () => colour(stacking.layers[layer]?.colour ?? "card", layer && faded() ? 0.5 : 1),
  });
  const values: uPlot.Axis.Values = (_, ticks, __, ___, gap) =>
    scene.picks.now.axis === "time" ? timeTicks(ticks, gap) : ticks.map(number);
  return {
    // A snapshot with no history has only its first and last moment.
    height: scene.xs.length > 2 ? 340 : 150,
    padding: [HEADROOM, RIGHT, 0, 0],
    scales: { x: { time: false }, y: { range: (_, __, max) => [0, 1.1 * max || 1] } },
    axes: [
      axis({ size: 26, space: 100, incrs: WHOLE_NUMBERS, grid: { show: false }, values }),
      bytesAxis(),
    ],
    cursor: {
      y: false,
      points: { show: false },
      drag: { setScale: false, dist: 4 },
      bind: { dblclick: () => null },
    },
    // Each layer is painted down to zero, over the one above it.
    series: [
      {},
      { ...area, width: 1, stroke: () => colour("muted"), fill: () => colour("muted", 0.08) },
      ...Array.from({ length: MOST_LAYERS }, (_, layer) => layerSeries(layer)).reverse(),
    ],
    hooks: { draw: [(plot) => annotate(scene, stacking, plot)] },
  };
}

function controls(scene: Scene) {
  const { picks, memory, trace } = scene;
  const groupings = memory.groupings.map(({ name }) => capital(name));
  const axes: Picks["axis"][] = ["time", "order"];
  function setAxis(index: number) {
    const [axis, whole] = [axes[index], scene.extent(axes[index])];
    const [from, to] = picks.now.range.map((x) => rowAt(scene.xs, x));
    const xs = memory.moments[axis];
    const start = from > 0 ? xs[from] : whole[0];
    picks.set({ axis, range: [start, Math.max(xs[to + 1] ?? whole[1], start + 1)] });
  }
  const zoomButton = (label: string, text: string, factor: number) =>
    button({ "aria-label": label, title: label }, () => zoom(scene, factor), text);
  const all = zoomButton("Show everything", "All", Number.POSITIVE_INFINITY);
  const shown = note();
  picks.show(["range"], () => {
    const [[from, to], [low, high]] = [picks.now.range, scene.extent()];
    const zoomed = to - from < (high - low) * 0.999;
    const width =
      picks.now.axis === "time" ? duration(to - from) : counted(Math.round(to - from), "event");
    const { order } = memory.moments;
    const whole = picks.now.axis === "order" && `over ${counted(order[order.length - 1], "event")}`;
    fill(shown, zoomed ? `${width} in view` : whole);
  });
  return [
    shown,
    memory.moments.reserved &&
      checkbox("Reserved", picks.now.reserved, (reserved) => picks.set({ reserved })),
    choice("Stack by", groupings, picks.now.grouping, (grouping) =>
      picks.set({ grouping, hidden: [] }),
    ),
    trace.timed && choice("Axis", ["Time", "Events"], axes.indexOf(picks.now.axis), setAxis),
    el("div", "choice", zoomButton("Zoom out", "−", 2), zoomButton("Zoom in", "+", 0.5), all),
  ];
}

function describeMoment(scene: Scene, slider: HTMLElement) {
  const { moment } = scene.picks.now;
  const { allocated } = scene.memory.moments;
  slider.setAttribute("aria-valuemax", `${allocated.length - 1}`);
  slider.setAttribute("aria-valuenow", `${moment}`);
  const text = `${bytes(allocated[moment])} at ${scene.whenAt(moment)}`;
  slider.setAttribute("aria-valuetext", text);
}

function omissions({ memory, trace }: Scene): string[] {
  const { order } = memory.moments;
  const allMoments = order[order.length - 1] + 1;
  const listed = memory.blocks.summed.reduce((sum, summed) => sum + +!summed, 0);
  return [
    !memory.everyBlock &&
      `${number(listed)} of ${counted(memory.allBlocks, "block")} are listed one by one. ` +
        "The rest are summed by origin, so totals are still exact.",
    order.length < allMoments &&
      `${number(order.length)} of ${counted(allMoments, "moment")} are shown: all those near ` +
        "the peak and the end, and the highest of each stretch elsewhere.",
    trace.summarised.length > 0 &&
      "This run is long, so it is shown in full only in some windows. In the stretches that have " +
        "a grey bar under them, only long-lived blocks are known.",
    trace.steps.leftOut > 0 && `${counted(trace.steps.leftOut, "step")} are not marked.`,
    trace.marks.leftOut > 0 && `${counted(trace.marks.leftOut, "mark")} are left out.`,
  ].filter((text) => text !== false);
}
