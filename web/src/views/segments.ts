// The allocator's segments at the picked moment, laid end to end like words, all to one scale.

import { drawing } from "../canvas";
import type { Segments } from "../data";
import { card, el, fill, note, swatch, tooltip } from "../dom";
import { bytes, counted, joined } from "../format";
import { rowAt } from "../memory";
import type { Scene } from "../scene";
import { colour } from "../theme";
import { blockSummary } from "./block";

interface Segment {
  address: number;
  size: number;
  used: number;
  blocks: number[];
  /** Along one long line, which wraps at the canvas's width. */
  start: number;
  length: number;
}

const [ROW, ROWS, GAP, NARROWEST] = [24, 9, 4, 5];

export function segmentsView(scene: Scene) {
  const { memory, picks } = scene;
  if (!memory.segments) return null;
  const all = memory.segments;
  const { address, size } = memory.blocks;
  const heading = note();
  let segments: Segment[] = [];
  let lineWidth = 1;

  const { canvas, redraw } = drawing("Segment map", scene.signal, (width, newPen) => {
    lineWidth = width;
    const pen = newPen(Math.ceil(layOut(segments, width) / width) * ROW);
    function paint(style: string, from: number, to: number) {
      pen.fillStyle = style;
      for (let row = Math.floor(from / width); row * width < to; row++) {
        pen.fillRect(from - row * width, row * ROW, to - from, ROW - GAP);
      }
    }
    const { bandOf, currentBands } = scene;
    const highlighted = new Set(scene.highlighted);
    const styles = currentBands.map((band) => colour(band.colour));
    const [free, finding, picked] = ["free", "finding", "ink"].map((name) => colour(name));
    for (const segment of segments) {
      const { start, length } = segment;
      paint(free, start, start + length);
      let drawn = start;
      for (const block of segment.blocks) {
        const from = start + ((address[block] - segment.address) * length) / segment.size;
        const to = Math.min(from + (size[block] * length) / segment.size, start + length);
        const special = block === picks.now.block ? picked : highlighted.has(block) && finding;
        if (to <= drawn && !special) continue;
        drawn = Math.max(to - from > 4 ? to - 1 : to, from + 1);
        paint(special || styles[bandOf[memory.blocks.origin[block]]], from, drawn);
      }
    }
  });

  function under({ offsetX, offsetY }: MouseEvent) {
    const along = Math.floor(offsetY / ROW) * lineWidth + offsetX;
    const segment = segments.find(({ start, length }) => start <= along && along < start + length);
    if (!segment) return null;
    const at = segment.address + ((along - segment.start) * segment.size) / segment.length;
    const pixel = segment.size / segment.length;
    const block = segment.blocks.find(
      (row) => address[row] < at + pixel && at < address[row] + size[row],
    );
    return { segment, block: block ?? null };
  }
  canvas.addEventListener("mousemove", (event) => {
    const found = under(event);
    if (!found) return tooltip(null);
    const { segment, block } = found;
    const title = el("b", "", `${bytes(segment.size)} segment`);
    const use = `: ${bytes(segment.used)} in ${counted(segment.blocks.length, "block")}`;
    tooltip(event, title, use, block !== null && blockSummary(scene, block));
  });
  canvas.addEventListener("mouseleave", () => tooltip(null));
  canvas.addEventListener("click", (event) => picks.set({ block: under(event)?.block ?? null }));

  picks.show(["moment"], () => {
    segments = segmentsAt(scene, all);
    const reserved = segments.reduce((sum, segment) => sum + segment.size, 0);
    const free = reserved - segments.reduce((sum, segment) => sum + segment.used, 0);
    const amounts = `${bytes(reserved)} in ${counted(segments.length, "segment")}`;
    fill(heading, joined(amounts, memory.everyBlock && `${bytes(free)} free`));
  });
  picks.on(["moment", "grouping", "finding", "block"], redraw);
  const free = memory.everyBlock ? "free" : "free, or in blocks that the page does not list";
  return card(
    "Segments at this moment",
    [heading, el("ul", "legend", el("li", "", swatch("free"), free))],
    canvas,
    all.leftOut > 0 && el("p", "caveat", `${counted(all.leftOut, "brief segment")} are left out.`),
  );
}

/** Largest first. The mapped ranges of an expandable segment are joined where they touch. */
function segmentsAt(scene: Scene, all: Segments): Segment[] {
  const { moment } = scene.picks.now;
  const byProcess = new Map<number, { list: Segment[]; starts: number[] }>();
  let joinable = false;
  for (const [row, address] of all.address.entries()) {
    if (moment < all.first[row] || moment >= all.last[row]) continue;
    const [process, size] = [all.process[row], all.size[row]];
    const own = byProcess.get(process) ?? { list: [], starts: [] };
    byProcess.set(process, own);
    const before = own.list.at(-1);
    if (before && joinable && all.expandable[row] && before.address + before.size === address) {
      before.size += size;
    } else {
      own.list.push({ address, size, used: 0, blocks: [], start: 0, length: 0 });
      own.starts.push(address);
    }
    joinable = !!all.expandable[row];
  }
  const { address, size, process } = scene.memory.blocks;
  for (const block of scene.live()) {
    const own = byProcess.get(process[block]);
    const segment = own?.list[rowAt(own.starts, address[block])];
    if (!segment || address[block] >= segment.address + segment.size) continue;
    segment.blocks.push(block);
    segment.used += size[block];
  }
  const segments = [...byProcess.values()].flatMap(({ list }) => list);
  for (const { blocks } of segments) blocks.sort((a, b) => address[a] - address[b]);
  return segments.sort((a, b) => b.size - a.size);
}

/** Gives the length of the whole line. */
function layOut(segments: Segment[], width: number): number {
  const scale = (ROWS * width) / segments.reduce((sum, { size }) => sum + size, 0);
  let end = 0;
  for (const segment of segments) {
    segment.length = Math.max(Math.round(segment.size * scale), NARROWEST);
    const room = width - (end % width);
    // Only a long segment is broken across rows.
    segment.start = segment.length > room && segment.length < width / 4 ? end + room : end;
    end = segment.start + segment.length + GAP;
  }
  return Math.max(end - GAP, 0);
}
