// The figures that sum a device up.

import type { Device } from "../data";
import { bar, type Child, card, el, tile } from "../dom";
import { bytes, duration, joined, percent, tail } from "../format";
import { lineView } from "./code";

export function tilesView({ name, peak, time }: Device) {
  const tiles: Child[] = [];
  if (peak) {
    const { allocated, reserved, driver, final, categories } = peak;
    const size = `${peak.approximate ? "about " : ""}${bytes(allocated)}`;
    const when = peak.step !== null ? `step ${peak.step}` : peak.time && duration(peak.time);
    tiles.push(
      tile(`Peak on ${name}`, size, joined(when, peak.op)),
      categories.length > 1 &&
        tile(
          "Largest part of it",
          categories[0][0].replaceAll("_", " "),
          `${percent(categories[0][1] / allocated)} of the peak`,
        ),
      tile("At the end", bytes(final), `${percent(final / allocated)} of the peak`),
      reserved !== null && tile("Reserved", bytes(reserved), "at most"),
      driver !== null && tile("Driver total", bytes(driver), "at most"),
    );
  }
  if (time) {
    const busy = `busy for ${percent(1 - time.idle / time.span)} of it`;
    tiles.push(tile(`Time on ${name}`, duration(time.span), busy));
    const part = (label: string, ns: number) =>
      !peak && ns > 0 && tile(label, duration(ns), `${percent(ns / time.span)} of it`);
    tiles.push(
      part("Compute", time.compute),
      part("Exposed communication", time.exposed),
      part("Idle", time.idle),
    );
  }
  return el("div", "tiles", tiles);
}

export function peakView({ peak, time }: Device) {
  const views: Child[] = [];
  if (peak) {
    const parts = (named: [string, number][]) =>
      named.map(
        ([name, size]): Part => [el("span", { class: "line", title: name }, tail(name, 44)), size],
      );
    const lines = peak.lines.map((line): Part => [lineView(line), line.bytes]);
    const located = peak.lines.some(({ place }) => place !== "(no line)");
    views.push(
      ranking("The peak, by line", located ? lines : [], peak.allocated, bytes),
      ranking("The peak, by category", parts(peak.categories), peak.allocated, bytes),
      ranking("The peak, by module", parts(peak.modules), peak.allocated, bytes),
    );
  }
  const kernels = time?.kernels.rows ?? [];
  const total = kernels.reduce((sum, { time_ns }) => sum + time_ns, 0);
  const slowest = kernels
    .slice(0, 5)
    .map(({ name, time_ns }): Part => [el("span", { class: "line", title: name }, name), time_ns]);
  return [views, ranking("Kernel time", slowest, total, duration)];
}

type Part = [label: Child, amount: number];

function ranking(title: string, parts: Part[], total: number, show: (amount: number) => string) {
  const items = parts
    .filter(([, amount]) => amount > total / 200)
    .map(([label, amount]) =>
      el(
        "li",
        "",
        label,
        el("b", "", show(amount)),
        el("span", "", percent(amount / total)),
        bar(amount / total),
      ),
    );
  return items.length > 0 && card(title, null, el("ol", "ranking", items));
}
