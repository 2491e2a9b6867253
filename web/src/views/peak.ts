// The figures that sum a device up.

import type { Device } from "../data";
import { bar, type Child, card, el, tile } from "../dom";
import { bytes, duration, joined, percent } from "../format";
import { lineView } from "./code";

export function tilesView({ name, peak, time }: Device) {
  const tiles: Child[] = [];
  if (peak) {
    const { allocated, reserved, driver, final } = peak;
    const size = `${peak.approximate ? "about " : ""}${bytes(allocated)}`;
    const when = peak.step !== null ? `step ${peak.step}` : peak.time && duration(peak.time);
    tiles.push(
      tile(`Peak on ${name}`, size, joined(when, peak.op)),
      tile("At the end", bytes(final), `${percent(final / allocated)} of the peak`),
      reserved !== null && tile("Reserved", bytes(reserved), "by the allocator, at most"),
      driver !== null && tile("Driver total", bytes(driver), "at most"),
    );
  }
  if (time) {
    const busy = `busy for ${percent(1 - time.idle / time.span)} of it`;
    tiles.push(tile(`Time on ${name}`, duration(time.span), busy));
  }
  return el("div", "tiles", tiles);
}

export function peakView({ peak, time }: Device) {
  const row = (amount: string, share: number, label: Child) =>
    el("li", "", label, bar(share), el("b", "", amount), el("span", "", percent(share)));
  const lines = peak?.lines.some(({ place }) => place !== "(no line)")
    ? peak.lines.map((line) => row(bytes(line.bytes), line.bytes / peak.allocated, lineView(line)))
    : [];
  const total = time?.kernels.rows.reduce((sum, { time_ns }) => sum + time_ns, 0) ?? 0;
  const kernels = (time?.kernels.rows ?? [])
    .slice(0, 5)
    .map(({ name, time_ns }) =>
      row(duration(time_ns), time_ns / total, lineView({ place: name, code: "" })),
    );
  return [
    lines.length > 0 && card("What fills the peak", null, el("ol", "ranking", lines)),
    kernels.length > 0 && card("Slowest kernels in all", null, el("ol", "ranking", kernels)),
  ];
}
