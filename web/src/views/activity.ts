// What filled a device's time.

import { drawing } from "../canvas";
import { WHOLE_NUMBERS } from "../chart";
import type { DeviceTime, TaskKind } from "../data";
import { card, el, swatch } from "../dom";
import { duration, joined, percent, timeTicks } from "../format";
import { colour } from "../theme";

const COLOURS: Record<TaskKind, string> = { compute: "c0", communication: "c1", copy: "c2" };
const [LABELS, LANE, GAP] = [96, 30, 6];

export function activityView(time: DeviceTime, signal: AbortSignal) {
  const kinds = (Object.keys(COLOURS) as TaskKind[]).filter((kind) => time[kind]);
  const item = (name: string, paint: string, ns: number, detail: unknown = "") => {
    const figures = joined(duration(ns), percent(ns / time.span), detail);
    return el("li", "", swatch(paint), name, el("b", "", figures));
  };
  const exposed = `${duration(time.exposed)} with no compute beside it`;
  const legend = el(
    "ul",
    "legend",
    kinds.map((kind) => item(kind, COLOURS[kind], time[kind], kind === "communication" && exposed)),
    item("idle", "track", time.idle),
  );
  const { activity } = time;
  if (!activity) return card("Device time", null, legend);

  const { canvas } = drawing("How busy the device was over time", signal, (width, newPen) => {
    const pen = newPen(kinds.length * (LANE + GAP) + 14);
    const columns = width - LABELS;
    for (const [lane, kind] of kinds.entries()) {
      const top = lane * (LANE + GAP);
      const busy = activity.busy[kind] ?? new Float64Array(1);
      pen.fillStyle = colour("muted");
      pen.fillText(kind, 0, top + LANE / 2);
      pen.fillStyle = colour("track");
      pen.fillRect(LABELS, top, columns, LANE);
      pen.fillStyle = colour(COLOURS[kind]);
      for (let x = 0; x < columns; x++) {
        const [from, to] = [x, x + 1].map((edge) => Math.floor((edge * busy.length) / columns));
        const part = busy.subarray(from, Math.max(to, from + 1));
        const height = Math.ceil((part.reduce((a, b) => a + b) / part.length / 100) * LANE);
        pen.fillRect(LABELS + x, top + LANE - height, 1, height);
      }
    }
    pen.fillStyle = colour("muted");
    pen.textAlign = "center";
    const span = activity.end - activity.begin || 1;
    const gap = WHOLE_NUMBERS.find((step) => (step * columns) / span > 100) ?? span;
    const ticks = [];
    for (let at = Math.ceil(activity.begin / gap) * gap; at < activity.end - gap / 3; at += gap)
      ticks.push(at);
    for (const [i, text] of timeTicks(ticks, gap).entries()) {
      const x = LABELS + ((ticks[i] - activity.begin) * columns) / span;
      pen.fillText(text, x, kinds.length * (LANE + GAP) + 7);
    }
  });
  return card("Device time", null, canvas, legend);
}
