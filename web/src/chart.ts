// The axes and the life cycle that every uPlot chart here shares.

import uPlot from "uplot";
import { onWidth } from "./canvas";
import { roundBytes } from "./format";
import { colour, font, onTheme } from "./theme";

export const LEFT = 68;
export const RIGHT = 14;
const POWERS_OF_TWO = Array.from({ length: 62 }, (_, power) => 2 ** power);
export const WHOLE_NUMBERS = Array.from({ length: 17 }, (_, power) =>
  [1, 2, 5].map((digit) => digit * 10 ** power),
).flat();

export function axis(options: uPlot.Axis): uPlot.Axis {
  const line = { stroke: () => colour("line"), width: 1 };
  const ticks = { ...line, size: 4 };
  return { stroke: () => colour("muted"), font: font(), grid: line, ticks, gap: 4, ...options };
}

export const bytesAxis = () =>
  axis({ size: LEFT, incrs: POWERS_OF_TWO, space: 40, values: (_, at) => at.map(roundBytes) });

/** Keeps a chart as wide as `parent`. `refresh` runs whenever it needs its data anew. */
export function chart(
  parent: HTMLElement,
  options: Omit<uPlot.Options, "width">,
  signal: AbortSignal,
  refresh: (plot: uPlot) => void,
): uPlot {
  const plot = new uPlot({ ...options, width: 300, legend: { show: false } }, undefined, parent);
  onWidth(parent, signal, (width) => {
    plot.setSize({ width, height: options.height });
    refresh(plot);
  });
  onTheme(() => refresh(plot), signal);
  signal.addEventListener("abort", () => plot.destroy());
  return plot;
}

export const stepped = uPlot.paths.stepped?.({ align: 1 });
