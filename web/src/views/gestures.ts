// The timeline under the pointer and the keyboard.

import type uPlot from "uplot";
import { el, swatch, tooltip } from "../dom";
import { bytes } from "../format";
import { rowAt } from "../memory";
import type { Scene } from "../scene";
import { blockSummary } from "./block";
import type { Stacking } from "./stacking";

/** Keeps `anchor` still: by default the picked moment, if that is in view. */
export function zoom(scene: Scene, factor: number, anchor?: number) {
  const [from, to] = scene.picks.now.range;
  const [low, high] = scene.extent();
  const picked = scene.xs[scene.picks.now.moment];
  const still = anchor ?? (from <= picked && picked <= to ? picked : (from + to) / 2);
  if (factor * (to - from) >= high - low) scene.zoomTo(low, high);
  else scene.zoomTo(still - (still - from) * factor, still + (to - still) * factor);
}

export function listen(scene: Scene, stacking: Stacking, plot: uPlot, slider: HTMLElement) {
  const { over } = plot;
  const { picks, memory } = scene;

  function under(event: MouseEvent) {
    const { left, top } = over.getBoundingClientRect();
    const last = stacking.moments.length - 1;
    const column = Math.min(Math.max(Math.floor(event.clientX - left), 0), last);
    const height = plot.posToVal(event.clientY - top, "y");
    return { column, moment: stacking.moments[column], ...stacking.at(column, height) };
  }

  over.addEventListener("mousemove", (event) => {
    if (event.buttons) return tooltip(null);
    const { moment, layer, block, column } = under(event);
    const { allocated, reserved } = memory.moments;
    const band = stacking.layers[layer];
    const size = band && stacking.tops[layer][column] - (stacking.tops[layer - 1]?.[column] ?? 0);
    tooltip(
      event,
      el("b", "", bytes(allocated[moment])),
      reserved && ` of ${bytes(reserved[moment])} reserved`,
      ` at ${scene.whenAt(moment)}`,
      band && el("div", "", swatch(band.colour), ` ${band.name}: ${bytes(size)}`),
      block !== null && blockSummary(scene, block),
    );
  });
  over.addEventListener("mouseleave", () => tooltip(null));
  over.addEventListener("click", (event) => {
    const { moment, block } = under(event);
    picks.set({ moment, block });
  });
  over.addEventListener("dblclick", () => {
    picks.set({ range: scene.extent(), block: null });
  });
  plot.hooks.setSelect = [
    () => {
      const { left, width } = plot.select;
      if (width > 0) scene.zoomTo(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
      plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    },
  ];
  over.addEventListener("wheel", (event) => {
    const [from, to] = picks.now.range;
    const sideways = event.shiftKey ? event.deltaX || event.deltaY : event.deltaX;
    if (event.ctrlKey || event.metaKey) {
      const factor = 2 ** Math.max(-0.5, Math.min(event.deltaY / 100, 0.5));
      zoom(scene, factor, plot.posToVal(event.offsetX, "x"));
    } else if (event.shiftKey || Math.abs(sideways) > Math.abs(event.deltaY)) {
      const shift = (sideways * (to - from)) / over.clientWidth;
      scene.zoomTo(from + shift, to + shift);
    } else {
      return;
    }
    event.preventDefault();
  });
  slider.addEventListener("keydown", (event) => {
    const action = !event.ctrlKey && !event.metaKey && !event.altKey && keyAction(scene, event);
    if (!action) return;
    event.preventDefault();
    action();
  });
}

function keyAction(scene: Scene, { key, shiftKey }: KeyboardEvent): (() => void) | undefined {
  const { xs, picks } = scene;
  const { moment, range } = picks.now;
  /** By a hundredth of the view, and at least one moment; with Shift, by just one. */
  function move(direction: number) {
    const far = rowAt(xs, xs[moment] + (direction * (range[1] - range[0])) / 100);
    const distance = shiftKey ? 1 : Math.max((far - moment) * direction, 1);
    scene.goTo(Math.min(Math.max(moment + direction * distance, 0), xs.length - 1));
  }
  const actions: Record<string, () => void> = {
    arrowleft: () => move(-1),
    arrowright: () => move(1),
    home: () => scene.goTo(0),
    end: () => scene.goTo(xs.length - 1),
    p: () => scene.goTo(scene.peak),
    "+": () => zoom(scene, 0.5),
    "=": () => zoom(scene, 0.5),
    "-": () => zoom(scene, 2),
    "0": () => scene.zoomTo(...scene.extent()),
  };
  return actions[key.toLowerCase()];
}
