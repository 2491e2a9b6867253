// The memory that is live at one moment, as a tree of calls or of modules.

import { folded, originOf, stackOf } from "../names";
import type { Scene } from "../scene";

export type Nesting = "calls" | "every call" | "modules";

export interface Branch {
  name: string;
  detail: string;
  size: number;
  blocks: number;
  /** The last is for the chosen finding's blocks, which the others leave out. */
  byBand: number[];
  /** The origins of the blocks that end here. */
  origins: number[];
  parent: Branch | null;
  children: Map<string, Branch>;
}

type Label = [name: string, detail?: string];

function branch([name, detail = ""]: Label, parent: Branch | null): Branch {
  return { name, detail, parent, size: 0, blocks: 0, byBand: [], origins: [], children: new Map() };
}

/** The bytes and the number of blocks of each origin among some rows. */
export function sumByOrigin({ memory }: Scene, rows: number[]) {
  const { origin, size, summed } = memory.blocks;
  const sizes = new Float64Array(memory.origins.site.length);
  const counts = new Float64Array(sizes.length);
  for (let i = 0; i < rows.length; i++) {
    const row = rows[i];
    sizes[origin[row]] += size[row];
    counts[origin[row]] += summed[row] || 1;
  }
  const present = [...counts.keys()].filter((row) => counts[row]);
  return present.map((row) => ({ origin: row, size: sizes[row], blocks: counts[row] }));
}

/** Its branches outlast a change of moment, so that each stack is walked only once. */
export class Tree {
  readonly root = branch(["all"], null);
  private parentsFirst = [this.root];
  private leaves: (Branch | undefined)[] = [];
  private labels: (Label | undefined)[] = [];

  constructor(
    private scene: Scene,
    private nesting: Nesting,
  ) {}

  /** Sums the blocks that are live at the picked moment. */
  fill(): Branch {
    const { bandOf, currentBands, highlighted, memory, picks } = this.scene;
    const sums = sumByOrigin(this.scene, this.scene.live());
    const leaves = sums.map(({ origin }) => this.leafOf(origin));
    for (const each of this.parentsFirst) {
      each.size = each.blocks = 0;
      each.byBand.length = currentBands.length + 1;
      each.byBand.fill(0);
    }
    for (const [i, { origin, size, blocks }] of sums.entries()) {
      leaves[i].size += size;
      leaves[i].blocks += blocks;
      leaves[i].byBand[bandOf[origin]] += size;
    }
    const { first, length, origin, size } = memory.blocks;
    for (const row of highlighted) {
      if (picks.now.moment < first[row] || picks.now.moment >= first[row] + length[row]) continue;
      const { byBand } = this.leafOf(origin[row]);
      byBand[bandOf[origin[row]]] -= size[row];
      byBand[currentBands.length] += size[row];
    }
    for (const { parent, size, blocks, byBand } of this.parentsFirst.toReversed()) {
      if (!parent || !blocks) continue;
      parent.size += size;
      parent.blocks += blocks;
      for (let band = 0; band < byBand.length; band++) parent.byBand[band] += byBand[band];
    }
    return this.root;
  }

  private leafOf(origin: number): Branch {
    const known = this.leaves[origin];
    if (known) return known;
    let at = this.root;
    for (const label of this.pathOf(origin)) {
      const key = label.join(" ");
      let child = at.children.get(key);
      if (!child) {
        child = branch(label, at);
        at.children.set(key, child);
        this.parentsFirst.push(child);
      }
      at = child;
    }
    at.origins.push(origin);
    this.leaves[origin] = at;
    return at;
  }

  private pathOf(origin: number): Label[] {
    const { trace, memory } = this.scene;
    const { site, op, module, category, scope } = originOf(trace, memory, origin);
    const named = (names: string[]) => names.filter(Boolean).map((name): Label => [name]);
    if (this.nesting === "modules")
      return named([...(module || "(no module)").split("."), category]);
    const all = stackOf(trace, trace.sites.forward[site] || trace.sites.stack[site]);
    // Where a profile names an operator that it did not record, that name is the scope.
    const known = named([category, op || scope]);
    if (!all.length) return known.length ? known : [["unknown origin"]];
    const stack = this.nesting === "calls" ? folded(trace, all) : all;
    return [...stack.reverse().map((frame) => this.labelOf(frame)), ...named([op])];
  }

  private labelOf(frame: number): Label {
    const known = this.labels[frame];
    if (known) return known;
    const { place, name, code } = this.scene.trace.frames[frame];
    const label: Label = place ? [place.slice(place.lastIndexOf("/") + 1), code || name] : [name];
    this.labels[frame] = label;
    return label;
  }
}

export const largestFirst = ({ children }: Branch) =>
  [...children.values()].filter(({ size }) => size).sort((a, b) => b.size - a.size);

export function originsUnder(top: Branch): number[] {
  return [...top.origins, ...[...top.children.values()].flatMap(originsUnder)];
}
