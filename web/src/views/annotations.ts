// What is drawn over the timeline's layers: steps, marks, the peak, failures and what is picked.

import type uPlot from "uplot";
import { fitted, type Pen } from "../canvas";
import { bytes } from "../format";
import type { Scene } from "../scene";
import { colour, font } from "../theme";
import type { Stacking } from "./stacking";

export const HEADROOM = 22;

/** In CSS pixels, from the top left corner of the plotting area. */
interface Frame {
  pen: Pen;
  width: number;
  height: number;
  x: (value: number) => number;
  y: (size: number) => number;
  /** The sides of the labels so far, by row, so that none covers another. */
  labels: [number, number][][];
}

export function annotate(scene: Scene, stacking: Stacking, plot: uPlot) {
  const { ctx: pen, bbox } = plot;
  if (!stacking.tops.length) return;
  const frame: Frame = {
    pen,
    width: bbox.width / devicePixelRatio,
    height: bbox.height / devicePixelRatio,
    x: (value) => plot.valToPos(value, "x"),
    y: (size) => plot.valToPos(size, "y"),
    labels: [[], [], []],
  };
  pen.save();
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, bbox.left, bbox.top);
  Object.assign(pen, { font: font(), textAlign: "left", textBaseline: "middle", lineWidth: 1 });
  pen.setLineDash([]);
  separateHighlighted(scene, stacking, frame);
  drawSteps(scene, frame);
  drawSummarised(scene, frame);
  drawBlock(scene, stacking, frame);
  rule(frame, frame.x(scene.xs[scene.picks.now.moment]), "ink");
  drawWhatIf(scene, frame);
  drawLandmarks(scene, frame);
  pen.restore();
}

function rule({ pen, width, height }: Frame, x: number, paint: string, dashes: number[] = []) {
  if (x < 0 || x > width) return;
  pen.strokeStyle = colour(paint);
  pen.setLineDash(dashes);
  pen.beginPath();
  pen.moveTo(Math.floor(x) + 0.5, 0);
  pen.lineTo(Math.floor(x) + 0.5, height);
  pen.stroke();
  pen.setLineDash([]);
}

function flag({ pen, width, labels }: Frame, x: number, text: string, paint: string) {
  if (x < 0 || x > width) return;
  pen.font = font(11, 600);
  const shown = fitted(pen, text, 240);
  const size = pen.measureText(shown).width + 12;
  const left = x + size > width ? x - size + 1 : x;
  const row = labels.findIndex((taken) => taken.every(([a, b]) => left > b || left + size < a));
  if (row < 0) return;
  labels[row].push([left, left + size]);
  pen.fillStyle = colour(paint);
  pen.beginPath();
  pen.roundRect(Math.floor(left), row * 19, size, 17, 3);
  pen.fill();
  pen.fillStyle = colour("card");
  pen.fillText(shown, left + 6, row * 19 + 9);
}

/** A box for each step that has room for one, and otherwise a tick for one step in several. */
function drawSteps(scene: Scene, { pen, width, height, x }: Frame) {
  const { begin, end, number } = scene.trace.steps;
  if (!begin.length) return;
  pen.fillStyle = colour("muted");
  pen.fillText("step", -8 - pen.measureText("step").width, -11.5);
  const label = pen.measureText(`${number.at(-1)}`).width + 8;
  let free = 0; // where the next label may start
  for (let step = 0; step < begin.length; step++) {
    const [from, to] = [x(scene.xOf(begin[step])), x(scene.xOf(end[step]))];
    const left = Math.max(from, 0);
    if (to <= 0 || from >= width || left < free) continue;
    const roomy = to - left >= label;
    pen.fillStyle = colour(roomy ? "track" : "others");
    pen.fillRect(Math.floor(left), -20, roomy ? Math.min(to, width) - left - 1 : 1, 16);
    pen.fillStyle = "rgba(128,128,128,.16)";
    if (roomy && from >= 1) pen.fillRect(Math.floor(from) - 1, 0, 1, height);
    pen.fillStyle = colour("muted");
    if (left + label <= width) pen.fillText(`${number[step]}`, left + 4, -11.5);
    free = left + label + (roomy || from < 0 ? 0 : 24);
  }
}

function drawSummarised(scene: Scene, { pen, width, height, x }: Frame) {
  pen.fillStyle = colour("muted");
  for (const span of scene.trace.summarised) {
    const [from, to] = span.map((time) => Math.min(Math.max(x(scene.xOf(time)), 0), width));
    pen.fillRect(from, height + 1, to - from, 3);
  }
}

function drawWhatIf(scene: Scene, { pen, width, height, x, y }: Frame) {
  const { whatIf } = scene.picks.now;
  if (!whatIf) return;
  const { begin, end, levels } = whatIf;
  const edge = (i: number) => x(scene.xOf(begin + ((end - begin) * i) / levels.length));
  pen.save();
  pen.beginPath();
  pen.rect(0, 0, width, height);
  pen.clip();
  pen.beginPath();
  for (const [i, level] of levels.entries()) {
    pen.lineTo(edge(i), y(level));
    pen.lineTo(edge(i + 1), y(level));
  }
  // A wider stroke behind it keeps it apart from the bands.
  for (const [paint, lineWidth] of [
    ["card", 5],
    ["good", 3],
  ] as const) {
    Object.assign(pen, { strokeStyle: colour(paint), lineWidth });
    pen.stroke();
  }
  pen.restore();
}

function drawLandmarks(scene: Scene, frame: Frame) {
  const { pen, x, y, width } = frame;
  const { xs, peak, memory, trace } = scene;
  for (const { moment, size } of memory.ooms.toReversed()) {
    const asked = size > 0 ? `: asked for ${bytes(size)}` : "";
    rule(frame, x(xs[moment]), "error");
    flag(frame, x(xs[moment]), `Out of memory${asked}`, "error");
  }
  if (trace.death) {
    rule(frame, x(xs[xs.length - 1]), "error");
    flag(frame, x(xs[xs.length - 1]), `It ${trace.death}`, "error");
  }
  const [left, level] = [x(xs[peak]), memory.moments.allocated[peak]];
  if (left >= 0 && left <= width && level > 0) {
    rule(frame, left, "ink", [2, 3]);
    flag(frame, left, `Peak ${bytes(level)}`, "ink");
    pen.beginPath();
    pen.arc(Math.floor(left) + 0.5, y(level), 3.5, 0, 2 * Math.PI);
    Object.assign(pen, { fillStyle: colour("ink"), strokeStyle: colour("card") });
    pen.fill();
    pen.stroke();
  }
  let previous = Number.NEGATIVE_INFINITY;
  for (const [mark, time] of trace.marks.time.entries()) {
    const at = x(scene.xOf(time));
    if (Math.abs(at - previous) < 12) continue;
    previous = at;
    rule(frame, at, "muted", [4, 3]);
    flag(frame, at, trace.strings[trace.marks.name[mark]], "muted");
  }
}

/** The columns in which a block is live. */
function columnsOf({ memory }: Scene, { moments }: Stacking, block: number): number[] {
  const first = memory.blocks.first[block];
  const last = first + memory.blocks.length[block];
  const columns = [];
  for (let x = 0; x < moments.length; x++) {
    if (first <= moments[x] && moments[x] < last) columns.push(x);
  }
  return columns;
}

/** A hairline over each of the finding's blocks, so that they can be counted. */
function separateHighlighted(scene: Scene, stacking: Stacking, { pen, y }: Frame) {
  if (scene.picks.now.hidden.includes(0)) return;
  const heights = new Float64Array(stacking.moments.length);
  const [zero, scale] = [y(0), y(0) - y(1)];
  pen.fillStyle = colour("finding", 0.55);
  for (const block of scene.highlighted) {
    const size = scene.memory.blocks.size[block];
    for (const x of columnsOf(scene, stacking, block)) {
      heights[x] += size;
      if (size * scale >= 3) pen.fillRect(x, Math.round(zero - heights[x] * scale), 1, 1);
    }
  }
}

function drawBlock(scene: Scene, stacking: Stacking, { pen, y }: Frame) {
  const { block } = scene.picks.now;
  if (block === null) return;
  const floor = stacking.floorOf(block);
  if (!floor) return;
  const height = Math.max(y(0) - y(scene.memory.blocks.size[block]), 2);
  pen.fillStyle = colour("ink");
  pen.globalAlpha = 0.8;
  for (const x of columnsOf(scene, stacking, block)) {
    pen.fillRect(x, y(floor[x]) - height, 1, height);
  }
  pen.globalAlpha = 1;
}
