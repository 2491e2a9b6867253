// Where the values of two runs part, and how the difference grows.

import type { Values } from "../data";
import { card, el, note } from "../dom";
import { lineView } from "./code";

export function valuesView({ headline, sides, remarks, plots }: Values) {
  const body = el(
    "div",
    "values",
    el("p", "", el("strong", "", headline)),
    sides.map(({ line, text }, index) =>
      el(
        "div",
        "side",
        el("strong", "", "AB"[index]),
        line && lineView(line),
        el("span", "", text),
      ),
    ),
    remarks.map((remark) => el("p", "", remark)),
    plots.map(plot),
  );
  const scale = "Bars show the relative difference, on a logarithmic scale from 1e-8 to 1";
  return card("Values", plots.length > 0 && note(scale), body);
}

function plot({ title, bars }: Values["plots"][number]) {
  const columns = bars.map(({ name, difference, height }) => {
    const column = el("span", "");
    column.style.height = `${Math.max(100 * height, 1)}%`;
    column.title = `${name}: ${difference === 0 ? 0 : difference.toExponential(0)}`;
    return column;
  });
  const ends = [bars[0], bars[bars.length - 1]].map(({ name }) => el("span", "", name));
  const figure = el("figure", "", el("figcaption", "", title), el("div", "columns", columns));
  figure.append(el("div", "ends", ends));
  return figure;
}
