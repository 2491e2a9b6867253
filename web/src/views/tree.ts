// The memory that is live at one moment, as a tree of calls or of modules.

import { folded, frameOf, originOf, stackOf } from "../names";
import type { Scene } from "../scene";

export type Nesting = "calls" | "every call" | "modules";

export interface Branch {
  name: string;
  detail: string;
  size: number;
  blocks: number;
  byBand: number[];
  /** The origins of the blocks that end here. */
  origins: number[];
  parent: Branch | null;
  children: Map<string, Branch>;
}

function branch(name: string, detail: string, parent: Branch | null): Branch {
  return { name, detail, parent, size: 0, blocks: 0, byBand: [], origins: [], children: new Map() };
}

/** The bytes and the number of blocks of each origin among some rows. */
export function sumByOrigin({ memory }: Scene, rows: number[]) {
  const { origin, size, summed } = memory.blocks;
  const sizes = new Float64Array(memory.origins.site.length);
  const counts = new Float64Array(sizes.length);
  for (const row of rows) {
    sizes[origin[row]] += size[row];
    counts[origin[row]] += summed[row] || 1;
  }
  const present = [...counts.keys()].filter((row) => counts[row]);
  return present.map((row) => ({ origin: row, size: sizes[row], blocks: counts[row] }));
}

export function growTree(scene: Scene, nesting: Nesting): Branch {
  const root = branch("all", "", null);
  const { bandOf, memory, picks } = scene;
  function add(path: string[][], size: number, blocks: number, band: number): Branch {
    let at = root;
    for (let depth = 0; ; depth++) {
      at.size += size;
      at.blocks += blocks;
      at.byBand[band] = (at.byBand[band] ?? 0) + size;
      if (depth === path.length) return at;
      const [name, detail = ""] = path[depth];
      const child = at.children.get(name + detail) ?? branch(name, detail, at);
      at.children.set(name + detail, child);
      at = child;
    }
  }
  for (const { origin, size, blocks } of sumByOrigin(scene, scene.live())) {
    add(pathOf(scene, origin, nesting), size, blocks, bandOf[origin]).origins.push(origin);
  }
  const unexplained = memory.moments.allocated[picks.now.moment] - root.size;
  if (unexplained > 0)
    add([["not traced to a block"]], unexplained, 0, scene.currentBands.length - 1);
  return root;
}

function pathOf({ trace, memory }: Scene, origin: number, nesting: Nesting): string[][] {
  const { site, op, module, category } = originOf(trace, memory, origin);
  if (nesting === "modules") {
    const parts = [...(module || "(no module)").split("."), category];
    return parts.filter(Boolean).map((part) => [part]);
  }
  const stack = stackOf(trace, trace.sites.forward[site] || trace.sites.stack[site]);
  const path = (nesting === "calls" ? folded(trace, stack) : stack).reverse().map((row) => {
    const { place, name, code } = frameOf(trace, row);
    return [place.slice(place.lastIndexOf("/") + 1) || name, code || (place && name)];
  });
  const ends = path.length ? [op] : [category, op || (category ? "" : "unknown origin")];
  return [...path, ...ends.filter(Boolean).map((name) => [name])];
}

export const largestFirst = ({ children }: Branch) =>
  [...children.values()].sort((a, b) => b.size - a.size);

export function originsUnder(top: Branch): number[] {
  return [...top.origins, ...[...top.children.values()].flatMap(originsUnder)];
}
