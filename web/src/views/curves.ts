// Plain curves of bytes: a whole run by step, host memory, and two runs side by side.

import { axis, bytesAxis, chart, RIGHT, stepped, WHOLE_NUMBERS } from "../chart";
import type { Column, Device, Host } from "../data";
import { card, el, fill, note, swatch } from "../dom";
import { bytes, instant, joined, number } from "../format";
import { highestRow } from "../memory";
import { colour } from "../theme";

interface Curve {
  name: string;
  paint: string;
  values: Column;
}

/** The first curve is filled, so that the two differ by more than colour. */
export function curvesView(
  xs: Column,
  tick: (x: number) => string,
  curves: Curve[],
  signal: AbortSignal,
) {
  const names = curves.map(({ name }) => name).join(" and ");
  const parent = el("div", { class: "chart", role: "img", "aria-label": `Chart of ${names}` });
  const readings = curves.map(() => el("b"));
  function read(at: number | null | undefined) {
    for (const [i, { values }] of curves.entries()) {
      fill(readings[i], typeof at === "number" && bytes(values[at]));
    }
  }
  chart(
    parent,
    {
      height: 260,
      padding: [10, RIGHT + 6, 0, 0],
      scales: { x: { time: false }, y: { range: (_, __, max) => [0, 1.05 * max || 1] } },
      axes: [
        axis({ size: 26, space: 90, incrs: WHOLE_NUMBERS, values: (_, at) => at.map(tick) }),
        bytesAxis(),
      ],
      cursor: { y: false, points: { show: false } },
      hooks: { setCursor: [({ cursor }) => read(cursor.idx)] },
      series: [
        {},
        ...curves.map(({ paint }, i) => ({
          stroke: () => colour(paint),
          fill: i ? undefined : () => colour(paint, 0.22),
          width: 1.5,
          paths: stepped,
          points: { show: false },
        })),
      ],
    },
    signal,
    (plot) => plot.setData([xs, ...curves.map(({ values }) => values)]),
  );
  const legend = curves.map(({ name, paint }, i) => el("li", "", swatch(paint), name, readings[i]));
  return [parent, el("ul", "legend", legend)];
}

export function hostView({ time, resident, kinds, limit }: Host, signal: AbortSignal) {
  const curves = Object.entries({ resident, ...kinds }).map(([name, values], i) => ({
    name,
    values,
    paint: `c${i}`,
  }));
  const peak = `${bytes(resident[highestRow(resident)])} at most`;
  const about = note(joined(peak, limit && `the cgroup's limit is ${bytes(limit)}`));
  return card("Host memory", about, curvesView(time, instant, curves, signal));
}

export function stepMemoryView(steps: NonNullable<Device["stepMemory"]>, signal: AbortSignal) {
  const curves = [
    { name: "at the end of the step", paint: "c0", values: steps.allocated },
    { name: "peak in the step", paint: "c1", values: steps.peak },
  ];
  const why = note("The timeline has full detail for only a part of it");
  return card("The whole run, by step", why, curvesView(steps.step, number, curves, signal));
}
