// The figures that sum a device up.

import type { Amount, Device, Host, StepTime } from "../data";
import { bar, type Child, card, choice, el, fill, note, tile } from "../dom";
import { bytes, counted, duration, joined, number, percent, tail } from "../format";
import { lineOf, NO_LINE } from "../names";
import { lineView } from "./code";

export function tilesView({ name, peak, time }: Device) {
  const tiles: Child[] = [];
  if (peak) {
    const { allocated, reserved, driver, capacity, final } = peak;
    const categories = peak.divisions.category.filter(({ label }) => label !== "unknown");
    const bound = peak.lowerBound ? "at least " : peak.approximate ? "about " : "";
    const size = bound + bytes(allocated);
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

function divisionView(title: string, amounts: Amount[]) {
  const names = amounts.map(({ label }) => lineOf(label).place || NO_LINE);
  if (names.every((name) => NOTHING_KNOWN.includes(name))) return null;
  const rows = amounts.map(({ label, bytes: size, shapes }, i): Row => {
    const isLine = typeof label !== "string" && label.place;
    return [isLine ? lineView(label) : nameView(names[i]), size, shapes];
  });
  return card(title, null, ranking(rows, bytes));
}

export function peakView(device: Device | null, host: Host | null) {
  const cards = Object.entries(device?.peak?.divisions ?? {}).map(([name, amounts]) =>
    divisionView(`The peak, by ${name}`, amounts),
  );
  if (host) cards.push(divisionView("Host memory at its peak", host.atPeak));
  const kernels = device?.time?.kernels.rows ?? [];
  const slowest = kernels.slice(0, 5).map(({ name, time_ns }): Row => [nameView(name), time_ns]);
  const rest = kernels.slice(slowest.length);
  const others = rest.reduce((sum, { time_ns }) => sum + time_ns, 0);
  if (others) slowest.push([nameView(counted(rest.length, "other")), others]);
  return [cards, kernels.length > 0 && card("Kernel time", null, ranking(slowest, duration))];
}

export function stepTimeView(time: StepTime) {
  const named = (times: Record<string, number>) =>
    Object.entries(times)
      .filter(([, ns]) => ns > 0)
      .map(([name, ns]): Row => [nameView(name.replaceAll("_", " ")), ns]);
  const lines = time.by_line.map(
    (line): Row => [line.place ? lineView(line) : nameView(NO_LINE), line.time_ns, line.activity],
  );
  const rest = lines.reduce((left, [, ns]) => left - ns, time.typical_ns);
  if (rest > 0) lines.push([nameView("the rest"), rest]);
  const divisions = [named(time.by_phase), named(time.by_activity), lines];
  const body = el("div", "", ranking(divisions[0], duration));
  const show = (index: number) => fill(body, ranking(divisions[index], duration));
  return card(
    "A typical step",
    [
      note(joined(duration(time.typical_ns), time.host_only && "on the host's clock")),
      choice("Divide the step by", ["Phase", "Activity", "Line"], 0, show),
    ],
    body,
  );
}

type Row = [label: Child, amount: number, detail?: string];

const nameView = (name: string) => el("span", { class: "line", title: name }, tail(name, 44));

/** The rows are all that there is, so each one's share is of their sum. */
function ranking(rows: Row[], show: (amount: number) => string) {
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
