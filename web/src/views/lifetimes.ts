// Under the timeline, a bar for each block of a finding that is too small to see there, and one
// for the picked block with its reads and writes.

import { drawing, type Pen } from "../canvas";
import { LEFT, RIGHT } from "../chart";
import { el, tooltip } from "../dom";
import { counted } from "../format";
import { usesOf } from "../memory";
import type { Scene } from "../scene";
import { colour } from "../theme";
import { blockSummary } from "./block";
import type { Stacking } from "./stacking";

const [LANE, PICKED] = [36, 22];

export function lifetimesView(scene: Scene, stacking: Stacking) {
  const { picks, memory } = scene;
  const small = () => (stacking.prominent ? [] : scene.highlighted);
  const laneHeight = () => Math.min(small().length * 6, LANE);

  const { canvas, redraw } = drawing("Lifetimes", scene.signal, (width, newPen) => {
    const [highlighted, { xs }] = [small(), scene];
    const { block, range } = picks.now;
    const lane = highlighted.length ? Math.max(laneHeight(), 14) + 4 : 0;
    const pen = newPen(lane + (block === null ? 0 : PICKED));
    const x = (value: number) => {
      const share = (value - range[0]) / (range[1] - range[0]);
      return LEFT + Math.min(Math.max(share, 0), 1) * (width - LEFT - RIGHT);
    };
    function life(row: number, top: number, height: number) {
      const first = memory.blocks.first[row];
      const from = xs[Math.min(first, xs.length - 1)];
      const to = xs[first + memory.blocks.length[row]] ?? Number.POSITIVE_INFINITY;
      if (to < range[0] || from > range[1]) return;
      pen.fillRect(x(from), top, Math.max(x(to) - x(from), 2), height);
    }

    if (lane) caption(pen, counted(highlighted.length, "block"), lane / 2 - 2);
    pen.fillStyle = colour("finding");
    const pitch = laneHeight() / highlighted.length;
    for (const [i, row] of highlighted.entries()) {
      life(row, lane - 4 - (i + 1) * pitch, pitch >= 3 ? pitch - 1 : Math.max(pitch, 1));
    }
    if (block === null) return;
    caption(pen, "picked", lane + PICKED / 2);
    pen.fillStyle = colour("ink", 0.35);
    life(block, lane + PICKED / 2 - 2, 4);
    for (const use of usesOf(memory, block)) {
      const at = scene.xOf(memory.ops.time[memory.uses.op[use]]);
      if (at < range[0] || at > range[1]) continue;
      const written = memory.uses.role[use] > 0;
      pen.fillStyle = colour(written ? "c1" : "c0");
      pen.fillRect(x(at) - 1, lane + (written ? 2 : PICKED / 2 - 2), 2, PICKED / 2);
    }
  });

  function under({ offsetY }: MouseEvent): number | undefined {
    const above = Math.max(laneHeight(), 14) - offsetY;
    return small()[Math.floor((above / laneHeight()) * small().length)];
  }
  canvas.addEventListener("mousemove", (event) => {
    const block = under(event);
    if (block === undefined) tooltip(null);
    else tooltip(event, blockSummary(scene, block));
  });
  canvas.addEventListener("mouseleave", () => tooltip(null));
  canvas.addEventListener("click", (event) =>
    picks.set({ block: under(event) ?? picks.now.block }),
  );
  picks.on(["finding", "block", "range"], redraw);

  const partial = el(
    "p",
    "note",
    "Only some of the finding's blocks may be highlighted: it lists no more.",
  );
  picks.show(["finding"], () => {
    partial.hidden = !scene.memory.someHighlights[picks.now.finding ?? -1];
  });
  return [canvas, partial];
}

function caption(pen: Pen, text: string, middle: number) {
  pen.fillStyle = colour("muted");
  pen.textAlign = "right";
  pen.fillText(text, LEFT - 8, middle);
}
