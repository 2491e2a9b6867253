// The changes that would lower the peak. Choosing one lays its curve over the timeline.

import type { WhatIf } from "../data";
import { button, card, el, fill, note } from "../dom";
import { bytes, joined } from "../format";
import type { Scene } from "../scene";
import { prose } from "./code";

const SHOWN = 6;

export function whatIfView({ picks }: Scene, changes: WhatIf[]) {
  if (!changes.length) return null;
  const details = el("div");
  const buttons = changes.slice(0, SHOWN).map((change) => {
    const choose = () => picks.set({ whatIf: picks.now.whatIf === change ? null : change });
    const name = change.change.replaceAll("_", " ").replaceAll("+", " + ");
    const label = joined(name, bytes(change.peak), change.fits && "the cheapest that fits");
    const element = button("", choose, label);
    picks.show(["whatIf"], () => {
      element.setAttribute("aria-pressed", `${picks.now.whatIf === change}`);
    });
    return element;
  });
  picks.show(["whatIf"], () => {
    const { whatIf } = picks.now;
    fill(details, whatIf && [el("p", "", prose(whatIf.how)), note(`Cost: ${whatIf.cost}.`)]);
  });
  const about = note("The peak after each change. Choose one to draw it on the timeline.");
  return card("What if", about, el("div", "choice", buttons), details);
}
