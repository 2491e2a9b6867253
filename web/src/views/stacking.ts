// The timeline's layers: the chosen finding's blocks at the bottom, and the bands above them.

import { highestMoments, sumLayers } from "../memory";
import type { Band, Scene } from "../scene";
import { titleOf } from "./verdict";

export const MOST_LAYERS = 10;
const UNKNOWN = 1; // the first band, just above the finding
const PROMINENT = 0.05; // of the peak

export class Stacking {
  layers: Band[] = [];
  /** The moment that each pixel column shows. */
  moments: Int32Array = new Int32Array(1);
  /** The top edge of each layer, in bytes, for each column. */
  tops: Float64Array[] = [];
  /** Whether each layer ever has anything in it. */
  used: boolean[] = [];
  /** Whether the finding's layer is large enough to see. */
  prominent = false;
  private layerOf = new Int8Array();

  constructor(private scene: Scene) {}

  regroup() {
    const { memory, bandOf, currentBands, highlighted, findings, picks } = this.scene;
    const { origin } = memory.blocks;
    this.layerOf = new Int8Array(origin.length);
    for (let row = 0; row < origin.length; row++) this.layerOf[row] = bandOf[origin[row]] + 1;
    for (const row of highlighted) this.layerOf[row] = 0;
    const name = titleOf(findings[picks.now.finding ?? 0]?.kind ?? "");
    this.layers = [{ name, code: "", colour: "finding" }, ...currentBands];
    const { order, allocated } = memory.moments;
    const sizes = this.sizesAt(highestMoments(order, allocated, this.scene.extent("order"), 200));
    this.used = sizes.map((each, layer) => each.some(Boolean) || this.layerOf.includes(layer));
    this.prominent = Math.max(...sizes[0]) > PROMINENT * allocated[this.scene.peak];
  }

  resample(columns: number) {
    const { xs, memory, picks } = this.scene;
    const { allocated } = memory.moments;
    this.moments = highestMoments(xs, allocated, picks.now.range, columns);
    this.tops = this.sizesAt(this.moments);
    for (const layer of picks.now.hidden) this.tops[layer].fill(0);
    for (let layer = 1; layer < this.tops.length; layer++) {
      for (let x = 0; x < columns; x++) this.tops[layer][x] += this.tops[layer - 1][x];
    }
  }

  /** The layers are made to add up to the source's own total, which blocks may not explain. */
  sizesAt(moments: Int32Array): Float64Array[] {
    const { memory } = this.scene;
    const layers = sumLayers(memory, moments, this.layerOf, this.layers.length);
    for (const [x, moment] of moments.entries()) {
      const total = memory.moments.allocated[moment];
      const explained = layers.reduce((sum, layer) => sum + layer[x], 0);
      if (explained <= total) layers[UNKNOWN][x] += total - explained;
      else for (const layer of layers) layer[x] = Math.round((layer[x] * total) / explained);
    }
    return layers;
  }

  /** The layer and the block at a height in a column. Within a layer the oldest lie lowest. */
  at(column: number, height: number): { layer: number; block: number | null } {
    const layer = this.tops.findIndex((top) => height < top[column]);
    const { size, summed } = this.scene.memory.blocks;
    let top = layer > 0 ? this.tops[layer - 1][column] : 0;
    for (const row of layer < 0 ? [] : this.scene.live(this.moments[column])) {
      if (this.layerOf[row] !== layer) continue;
      top += size[row];
      if (height < top) return { layer, block: summed[row] ? null : row };
    }
    return { layer, block: null };
  }

  /** The lower edge of a block in each column, unless its layer is hidden. */
  floorOf(block: number): Float64Array | null {
    const layer = this.layerOf[block];
    if (this.scene.picks.now.hidden.includes(layer)) return null;
    const below = new Int8Array(this.layerOf.length).fill(-1);
    for (let row = 0; row < block; row++) if (this.layerOf[row] === layer) below[row] = 0;
    const [floor] = sumLayers(this.scene.memory, this.moments, below, 1);
    return layer ? floor.map((height, x) => height + this.tops[layer - 1][x]) : floor;
  }
}
