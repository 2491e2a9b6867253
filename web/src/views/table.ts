// A table that sorts, searches, and makes elements only for the rows in sight.

import { bar, button, type Child, el, fill, note } from "../dom";
import { counted, number } from "../format";

export interface Field<Row> {
  title: string;
  /** What it is sorted by, and searched by if it is text. */
  value: (row: Row) => string | number;
  cell?: (row: Row) => Child;
  style?: "amount" | "wide" | "share";
}

const FIRST_ROWS = 10;
const MORE_ROWS = 50;

export const label = <Row>(title: string, value: (row: Row) => string, style?: "wide") =>
  ({ title, value, style }) satisfies Field<Row>;

export function amount<Row>(
  title: string,
  value: (row: Row) => number,
  show: (value: number) => Child,
): Field<Row> {
  return { title, value, cell: (row) => show(value(row)), style: "amount" };
}

export function share<Row>(value: (row: Row) => number, colour?: (row: Row) => string): Field<Row> {
  return { title: "Share", value, cell: (row) => bar(value(row), colour?.(row)), style: "share" };
}

/** `sort` is the field to start with; without one, rows stay in the order given. */
export function table<Row>(
  name: string,
  fields: Field<Row>[],
  options: { rows: Row[]; sort?: number; leftOut?: number; pick?: (row: Row) => void },
) {
  let { rows, sort } = options;
  let descending = sort !== undefined && !!fields[sort].style;
  let shown = FIRST_ROWS;
  const search = el("input", { type: "search", placeholder: "Search" });
  search.setAttribute("aria-label", `Search ${name.toLowerCase()}`);
  search.addEventListener("input", render);
  const heads = fields.map(({ title, style }, i) =>
    el(
      "th",
      { class: style ?? "", scope: "col" },
      button("", () => sortBy(i), title),
    ),
  );
  const [body, count] = [el("tbody"), el("span")];
  const more = button("link", showMore, "Show more");

  function showMore() {
    shown += MORE_ROWS;
    render();
  }

  function sortBy(index: number) {
    const { style } = fields[index];
    descending = index === sort ? !descending : style === "amount" || style === "share";
    sort = index;
    render();
  }

  function matching(): Row[] {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (!words.length || !rows.length) return rows;
    const texts = fields.filter(({ value }) => typeof value(rows[0]) === "string");
    return rows.filter((row) => {
      const text = texts.map(({ value }) => value(row)).join(" ");
      return words.every((word) => text.toLowerCase().includes(word));
    });
  }

  function rowView(row: Row) {
    const cells = fields.map(({ value, cell, style }) => {
      const title = cell ? "" : value(row);
      return el("td", { class: style ?? "", title }, cell ? cell(row) : `${title}`);
    });
    const element = el("tr", options.pick ? "pickable" : "", cells);
    element.addEventListener("click", () => options.pick?.(row));
    return element;
  }

  function render() {
    const found = matching();
    const top = sort === undefined ? found : firstBy(found, fields[sort].value, descending, shown);
    for (const [i, head] of heads.entries()) {
      head.setAttribute("aria-sort", i !== sort ? "none" : descending ? "descending" : "ascending");
    }
    fill(body, top.slice(0, shown).map(rowView));
    more.hidden = found.length <= shown;
    const all = found.length ? counted(found.length, "row") : "No rows";
    fill(count, more.hidden ? all : `${number(shown)} of ${all}`);
  }

  function setRows(next: Row[]) {
    rows = next;
    render();
  }

  render();
  const { leftOut } = options;
  const grid = el("table", { "aria-label": name }, el("thead", "", el("tr", "", heads)), body);
  const foot = note(count, more, !!leftOut && `${number(leftOut)} more are left out of the page.`);
  return { element: el("div", "table", el("div", "scroll", grid), foot), search, setRows };
}

/** The first rows in order, without sorting the many that will not be shown. */
function firstBy<Row>(rows: Row[], value: Field<Row>["value"], descending: boolean, count: number) {
  const before = (a: string | number, b: string | number) => (descending ? a > b : a < b);
  let best: { row: Row; key: string | number }[] = [];
  let worst: string | number | undefined;
  function trim() {
    best.sort((a, b) => +before(b.key, a.key) - +before(a.key, b.key));
    best = best.slice(0, count);
    worst = best.at(-1)?.key;
  }
  for (const row of rows) {
    const key = value(row);
    if (worst !== undefined && !before(key, worst)) continue;
    if (best.push({ row, key }) > 4 * count) trim();
  }
  trim();
  return best.map(({ row }) => row);
}
