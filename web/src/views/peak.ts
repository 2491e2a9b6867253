// The figures that sum a device up.

import type { Device } from "../data";
import { bar, type Child, card, el, tile } from "../dom";
import { bytes, counted, duration, joined, number, percent, tail } from "../format";
import { lineOf, NO_LINE } from "../names";
import { lineView } from "./code";

export function tilesView({ name, peak, time }: Device) {
  const tiles: Child[] = [];
  if (peak) {
    const { allocated, reserved, driver, capacity, final } = peak;
    const categories = peak.divisions.category.filter(({ label }) => label !== "unknown");
    const size = `${peak.approximate ? "about " : ""}${bytes(allocated)}`;
    const when = peak.step !== null ? `step ${peak.step}` : peak.time && duration(peak.time);
    tiles.push(
      tile(`Peak on ${name}`, size, joined(capacity && `of ${bytes(capacity)}`, when, peak.op)),
      categories.length > 1 &&
        tile(
          "Largest part of it",
          lineOf(categories[0].label).place.replaceAll("_", " "),
          `${percent(categories[0].bytes / allocated)} of the peak`,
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

const NOTHING_KNOWN = [NO_LINE, "unknown", "(no module)"];

export function peakView({ peak, time }: Device) {
  const cards = Object.entries(peak?.divisions ?? {}).map(([name, amounts]) => {
    const lines = amounts.map(({ label }) => lineOf(label));
    const named = lines.map(({ place, code }) => ({ place: place || NO_LINE, code }));
    if (named.every(({ place }) => NOTHING_KNOWN.includes(place))) return null;
    const rows = amounts.map(
      ({ bytes: size, shapes }, i): Row => [
        name === "line" ? lineView(named[i]) : nameView(named[i].place),
        size,
        shapes,
      ],
    );
    return card(`The peak, by ${name}`, null, ranking(rows, bytes));
  });
  const kernels = time?.kernels.rows ?? [];
  const slowest = kernels.slice(0, 5).map(({ name, time_ns }): Row => [nameView(name), time_ns]);
  const rest = kernels.slice(slowest.length);
  const others = rest.reduce((sum, { time_ns }) => sum + time_ns, 0);
  if (others) slowest.push([nameView(counted(rest.length, "other")), others]);
  return [cards, kernels.length > 0 && card("Kernel time", null, ranking(slowest, duration))];
}

type Row = [label: Child, amount: number, detail?: string];

const nameView = (name: string) => el("span", { class: "line", title: name }, tail(name, 44));

/** The rows are all that there is, so each one's share is of their sum. */
export function ranking(rows: Row[], show: (amount: number) => string) {
  const total = rows.reduce((sum, [, amount]) => sum + amount, 0);
  const items = rows.map(([label, amount, detail]) =>
    el(
      "li",
      "",
      label,
      el("b", { title: number(amount) }, show(amount)),
      el("span", "", percent(amount / total)),
      detail && el("small", { class: "line", title: detail }, detail),
      bar(amount / total),
    ),
  );
  return el("ol", "ranking", items);
}
