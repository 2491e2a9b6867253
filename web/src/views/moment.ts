// What was live at the picked moment, as a flame graph and a table.

import { card, checkbox, choice, el, fill, note, swatch } from "../dom";
import { bytes, counted, joined, number, tail } from "../format";
import { lifeOf } from "../memory";
import { NO_LINE, originOf, tensorOf } from "../names";
import type { Scene } from "../scene";
import { lineView } from "./code";
import { flameView } from "./flame";
import { amount, type Field, label, share, table } from "./table";
import { type Branch, type Nesting, originsUnder, sumByOrigin, Tree } from "./tree";

export function momentView(scene: Scene) {
  const { picks, memory, trace } = scene;
  const has = (name: string) => memory.groupings.some((grouping) => grouping.name === name);
  const [heading, mismatch, body, searchSlot] = [
    note(),
    el("p", "caveat"),
    el("div"),
    el("div", "slot"),
  ];
  let [byModule, everyCall] = [has("module") && !has("line"), false];
  const trees: Partial<Record<Nesting, Tree>> = {};
  let rows: number[] = [];
  let setRows: (rows: number[]) => void;

  function showTable(index: number) {
    const shown = index ? linesTable(scene) : blocksTable(scene, has);
    fill(body, shown.element);
    fill(searchSlot, shown.search);
    setRows = shown.setRows;
    setRows(rows);
  }
  function narrow(branch: Branch) {
    const origins = branch.parent && new Set(originsUnder(branch));
    rows = origins
      ? scene.live().filter((row) => origins.has(memory.blocks.origin[row]))
      : scene.live();
    setRows(rows);
  }
  const flame = flameView(scene, narrow);

  function refresh() {
    const { moment } = picks.now;
    const nesting = byModule ? "modules" : everyCall ? "every call" : "calls";
    trees[nesting] ??= new Tree(scene, nesting);
    const root = trees[nesting].fill();
    const total = memory.moments.allocated[moment];
    const amounts = `${bytes(root.size)} in ${counted(root.blocks, "block")}`;
    fill(heading, joined(moment === scene.peak && "The peak", scene.whenAt(moment), amounts));
    const gap = bytes(Math.abs(total - root.size));
    const more = scene.isSummarised(moment)
      ? `This stretch is summarised: up to ${gap} more was in short-lived blocks.`
      : `The source counts ${gap} more, which it does not trace to any block.`;
    const why =
      root.size < total
        ? more
        : `The source's own total is ${gap} less: it may have lost some frees.`;
    mismatch.hidden = root.size === total;
    fill(mismatch, why);
    flame.show(root, nesting === "calls");
  }
  showTable(0);
  picks.show(["moment", "grouping", "finding"], refresh);

  function nestBy(index: number) {
    byModule = index === 1;
    refresh();
  }
  function unfold(checked: boolean) {
    everyCall = checked;
    refresh();
  }
  const controls = [
    heading,
    trace.frames.some(({ place, owner }) => place && owner) &&
      checkbox("Library frames", false, unfold),
    has("module") && choice("Nest by", ["Calls", "Modules"], +byModule, nestBy),
  ];
  const tabs = has("line") && choice("List", ["Blocks", "Lines"], 0, showTable);
  const toolbar = el("div", "toolbar", tabs, searchSlot);
  return card("Live at this moment", controls, mismatch, flame.element, toolbar, body);
}

function blocksTable(scene: Scene, has: (grouping: string) => boolean) {
  const { trace, memory, picks } = scene;
  const { size, summed, origin } = memory.blocks;
  const origins: ReturnType<typeof originOf>[] = [];
  function from(row: number) {
    origins[origin[row]] ??= originOf(trace, memory, origin[row]);
    return origins[origin[row]];
  }
  const sizeCell = (row: number) => {
    const parts = [bytes(size[row]), swatch(scene.colourOf(row))];
    // The row handles the click: the button is there for the keyboard.
    return summed[row] ? parts : el("button", "link", parts);
  };
  const tensor = (row: number) =>
    summed[row] ? `${counted(summed[row], "block")}, summed` : tensorOf(trace, memory, row);
  const since = (row: number) => {
    if (summed[row]) return "";
    const { begin } = lifeOf(memory, row);
    return begin === null ? "earlier" : scene.when(begin).split(" · ").at(-1);
  };
  const fields: (Field<number> | false)[] = [
    { title: "Size", value: (row) => size[row], cell: sizeCell, style: "amount" },
    (trace.layouts.length > 1 || !memory.everyBlock) && label("Tensor", tensor),
    has("line") && {
      title: "Line",
      value: (row) => `${from(row).location.place} ${from(row).location.code}`,
      cell: (row) => lineView(from(row).location),
      style: "wide",
    },
    has("module") && {
      ...label("Module", (row: number) => from(row).module),
      cell: (row) => el("span", { title: from(row).module }, tail(from(row).module, 22)),
    },
    has("category") && label("Category", (row) => from(row).category),
    has("scope") && label("Scope", (row) => from(row).scope),
    has("operator") && label("Operator", (row) => from(row).op, has("line") ? undefined : "wide"),
    { title: "Since", value: (row) => memory.blocks.first[row], cell: since },
  ];
  const pick = (row: number) => summed[row] || picks.set({ block: row });
  const shown = fields.filter((field) => field !== false);
  return table("Live blocks", shown, { rows: [], sort: 0, pick });
}

function linesTable(scene: Scene) {
  const { trace, memory, picks } = scene;
  type Row = { place: string; code: string; size: number; blocks: number };
  const shown = table<Row>(
    "Live lines",
    [
      amount("Size", (row) => row.size, bytes),
      share((row) => row.size / memory.moments.allocated[picks.now.moment]),
      { title: "Line", value: (row) => `${row.place} ${row.code}`, cell: lineView, style: "wide" },
      amount("Blocks", (row) => row.blocks, number),
    ],
    { rows: [], sort: 0 },
  );
  function setRows(rows: number[]) {
    const lines = new Map<string, Row>();
    for (const { origin, size, blocks } of sumByOrigin(scene, rows)) {
      const { place, code } = originOf(trace, memory, origin).location;
      const line = lines.get(place) ?? { place: place || NO_LINE, code, size: 0, blocks: 0 };
      lines.set(place, { ...line, size: line.size + size, blocks: line.blocks + blocks });
    }
    shown.setRows([...lines.values()]);
  }
  return { ...shown, setRows };
}
