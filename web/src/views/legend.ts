// The timeline's layers, with their sizes at the picked moment. Pressing one hides it.

import { button, el, fill, swatch } from "../dom";
import { bytes, tail } from "../format";

import type { Scene } from "../scene";
import type { Stacking } from "./stacking";

export function legendView({ picks }: Scene, stacking: Stacking) {
  const list = el("ul", { class: "legend", "aria-label": "Layers at the picked moment" });
  let figures: HTMLElement[] = [];

  function item(layer: number) {
    const { name, code, colour } = stacking.layers[layer];
    const parts = [swatch(colour), tail(name, 36), figures[layer]];
    const element = button({ "aria-pressed": true, title: `${name}  ${code}` }, toggle, parts);
    function toggle() {
      const { hidden } = picks.now;
      const show = hidden.includes(layer);
      element.setAttribute("aria-pressed", `${show}`);
      picks.set({ hidden: show ? hidden.filter((other) => other !== layer) : [...hidden, layer] });
    }
    return el("li", "", element);
  }

  picks.show(["grouping", "finding"], () => {
    figures = stacking.layers.map(() => el("b"));
    const [finding, ...bands] = stacking.used.map((used, layer) => used && item(layer));
    fill(list, finding && [finding, el("li", "note", "besides:")], bands);
  });
  picks.show(["grouping", "finding", "moment"], () => {
    const sizes = stacking.sizesAt(Int32Array.of(picks.now.moment));
    for (const [layer, [size]] of sizes.entries()) fill(figures[layer], bytes(size));
  });
  return list;
}
