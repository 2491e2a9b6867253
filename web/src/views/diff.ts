// The page for a comparison: A is the base, and a change is B less A.

import type { Alignment, Change, DeviceChange, DiffPage, Entry, OpChange, Rows } from "../data";
import { bar, type Child, card, choice, el, facts, fill, note, picker, swatch, tile } from "../dom";
import { bytes, capital, counted, duration, joined, number, signed } from "../format";
import { lineView } from "./code";
import { curvesView } from "./curves";
import { masthead } from "./masthead";
import { amount, type Field, label, table } from "./table";
import { valuesView } from "./values";

export function showDiff(page: DiffPage) {
  const [a, b] = page.sides.map(({ name, step }) => joined(name, step !== null && `step ${step}`));
  const [tiles, memory] = [el("div", "tiles"), el("div", "slot")];
  let views = new AbortController();
  function showDevice(index: number) {
    views.abort();
    views = new AbortController();
    const device = page.devices[index];
    const [first, second] = page.sides;
    fill(
      tiles,
      device && [
        changeTile(`Peak on ${device.name}`, device.peak.a, device.peak.b, bytes),
        changeTile("At the end", device.end.a, device.end.b, bytes),
      ],
      first.ops + second.ops > 0 && changeTile("Operators", first.ops, second.ops, number),
      changeTile("Allocations", first.allocations, second.allocations, number),
    );
    fill(
      memory,
      device && [
        curves(device, [a, b], views.signal),
        divisions(device, first.name === second.name && first.step !== null),
      ],
    );
  }
  showDevice(0);
  const names = page.devices.map(({ name }) => name);
  const title = [swatch("c0"), ` A: ${a}`, el("span", "versus", "→"), swatch("c1"), ` B: ${b}`];
  document.body.append(
    masthead(title, "", picker("Device", names, 0, showDevice)),
    el(
      "main",
      "alone",
      page.caveats.map((caveat) => el("p", "caveat", caveat)),
      page.values && valuesView(page.values),
      tiles,
      memory,
      page.alignment ? alignmentView(page.alignment) : note("The two have no sequence to align."),
      operatorsView(page.operators),
    ),
  );
}

const change = (by: number, show = bytes) =>
  el("span", by > 0 ? "more" : by < 0 ? "less" : "", signed(by, show));

function changeTile(title: string, a: number, b: number, show: (value: number) => string) {
  if (a === b) return tile(title, "No change", `${show(a)} in both`);
  const share = a && signed((100 * (b - a)) / a, (value) => `${value.toFixed(1)}%`);
  return tile(title, change(b - a, show), joined(`${show(a)} → ${show(b)}`, share));
}

function curves({ curves }: DeviceChange, names: string[], signal: AbortSignal) {
  const xs = curves.a.map((_, i) => (100 * i) / (curves.a.length - 1));
  const both = [
    { name: `A: ${names[0]}`, paint: "c0", values: curves.a },
    { name: `B: ${names[1]}`, paint: "c1", values: curves.b },
  ];
  const chart = curvesView(xs, (x) => `${x}%`, both, signal);
  return card("Memory", note("Each side is spread over its own allocations and frees"), chart);
}

/** A, B and the change, with a bar that goes left for less and right for more. */
function changeFields<Row extends Change>(rows: Row[]): Field<Row>[] {
  const size = (row: Row) => Math.abs(row.b - row.a);
  const largest = rows.reduce((most, row) => Math.max(most, size(row)), 0);
  const bars = ({ a, b }: Row) =>
    el("span", "diverging", bar((a - b) / largest, "less"), bar((b - a) / largest, "more"));
  return [
    amount("A", (row) => row.a, bytes),
    amount("B", (row) => row.b, bytes),
    amount("Change", (row) => row.b - row.a, change),
    { title: "How far", value: size, cell: bars, style: "share" },
  ];
}

function divisions(device: DeviceChange, stepsOfOneRun: boolean) {
  const kinds = Object.keys(device.peak.by);
  // Between two steps, what stays behind is the question.
  const shown = { moment: +stepsOfOneRun, kind: 0 };
  const [body, searchSlot] = [el("div"), el("div", "slot")];
  function show(picked: Partial<typeof shown>) {
    const { moment, kind } = Object.assign(shown, picked);
    const { rows, leftOut } = [device.peak, device.end][moment].by[kinds[kind]];
    const name: Field<Change> = {
      title: capital(kinds[kind]),
      value: (row) => `${row.name} ${row.code}`,
      cell: (row) => lineView({ place: row.name, code: row.code }, row.note),
      style: "wide",
    };
    const made = table("Changes", [name, ...changeFields(rows)], { rows, leftOut });
    fill(body, made.element);
    fill(searchSlot, made.search);
  }
  show({});
  const controls = [
    choice("Moment", ["At the peak", "At the end"], shown.moment, (moment) => show({ moment })),
    choice("Divide by", kinds.map(capital), 0, (kind) => show({ kind })),
    searchSlot,
  ];
  return card("What changed", controls, body);
}

function alignmentView({ of, matched, onlyA, onlyB, partings, differences }: Alignment) {
  const entry = (item: Entry | null): Child => {
    if (!item) return "nothing";
    const step = item.step !== null && `step ${item.step}`;
    const sizes = `allocates ${bytes(item.allocated)}, level ${bytes(item.level)}`;
    const title = el(
      "div",
      "",
      el("b", "", item.name),
      " · ",
      joined(`#${item.index}`, step, sizes),
    );
    return [title, item.place && lineView({ place: item.place, code: item.code })];
  };
  const firsts = partings.map(({ title, a, b }) =>
    el(
      "div",
      "",
      el("h3", "", title),
      facts([
        ["A", entry(a)],
        ["B", entry(b)],
      ]),
    ),
  );
  type Row = (typeof differences)[number];
  const fields: Field<Row>[] = [
    label("Name", (row) => row.name),
    {
      title: "Line",
      value: (row) => row.place,
      cell: ({ place, code }) => lineView({ place, code }),
      style: "wide",
    },
    label("How", (row) => row.note),
    amount("Count", (row) => row.count, number),
    ...changeFields(differences),
  ];
  const { element, search } = table("Differences", fields, { rows: differences });
  const counts = joined(
    `${counted(matched, of.slice(0, -1))} in both`,
    `${number(onlyA)} only in A`,
    `${number(onlyB)} only in B`,
  );
  return card(
    `Aligned ${of}`,
    [note(counts), differences.length > 0 && search],
    firsts.length
      ? el("div", "partings", firsts)
      : note(`The ${of} and their memory are the same.`),
    differences.length > 0 && element,
  );
}

function operatorsView({ rows, leftOut }: Rows<OpChange>) {
  if (!rows.length) return null;
  const fields: Field<OpChange>[] = [
    label("Operator", (op) => op.name, "wide"),
    amount("Calls in B", (op) => op.b_calls, number),
    amount(
      "Change",
      (op) => op.b_calls - op.a_calls,
      (by) => change(by, number),
    ),
    amount("Allocated in B", (op) => op.b_allocated_bytes, bytes),
    amount("Change", (op) => op.b_allocated_bytes - op.a_allocated_bytes, change),
    amount("Host time in B", (op) => op.b_time_ns, duration),
    amount(
      "Change",
      (op) => op.b_time_ns - op.a_time_ns,
      (by) => signed(by, duration),
    ),
  ];
  const { element, search } = table("Operators", fields, { rows, leftOut });
  return card("Operators", search, element);
}
