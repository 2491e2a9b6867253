// Questions about one device's blocks and moments.

import type { Column, Memory } from "./data";
import { accumulate } from "./unpack";

/** The last row whose value is at most `value`, or -1. */
export function rowAt(sorted: ArrayLike<number>, value: number): number {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

export function highestRow(values: ArrayLike<number>): number {
  let best = 0;
  for (let row = 1; row < values.length; row++) if (values[row] > values[best]) best = row;
  return best;
}

/** Oldest first. */
export function liveBlocks({ blocks }: Memory, moment: number): number[] {
  const { first, length } = blocks;
  const live = [];
  for (let row = 0; row < first.length && first[row] <= moment; row++) {
    if (moment < first[row] + length[row]) live.push(row);
  }
  return live;
}

/** When a block was allocated and freed; null for what happened outside the trace. */
export function lifeOf({ blocks, moments }: Memory, row: number) {
  const time = (moment: number) => moments.time[Math.min(moment, moments.time.length - 1)];
  const first = blocks.first[row];
  return {
    begin: blocks.earlier[row] ? null : time(first) + blocks.allocLag[row],
    end: blocks.freed[row] ? time(first + blocks.length[row]) + blocks.freeLag[row] : null,
  };
}

/** The rows of `uses` for one block. */
export function usesOf({ tensors }: Memory, row: number): number[] {
  let start = 0;
  for (let before = 0; before < row; before++) start += tensors.usesShown[before];
  return Array.from({ length: tensors.usesShown[row] }, (_, i) => start + i);
}

/** For each of `count` equal columns of a range, its highest moment, so that no spike is lost. */
export function highestMoments(xs: Column, levels: Column, [from, to]: number[], count: number) {
  const highest = new Int32Array(count);
  let moment = Math.max(rowAt(xs, from - 0.5), 0);
  for (let column = 0; column < count; column++) {
    const edge = from + ((to - from) * (column + 1)) / count;
    let best = moment;
    while (moment + 1 < xs.length && xs[moment + 1] < edge) {
      if (levels[++moment] > levels[best]) best = moment;
    }
    highest[column] = best;
  }
  return highest;
}

/** The bytes in each of `count` layers at each of some sorted moments. Layer -1 is not summed. */
export function sumLayers(memory: Memory, moments: Int32Array, layerOf: Int8Array, count: number) {
  const { first, length, size } = memory.blocks;
  const [low, high] = [moments[0], moments[moments.length - 1] + 1];
  const columnFrom = new Int32Array(high - low + 1).fill(moments.length);
  for (let column = 0, moment = low; column < moments.length; column++) {
    while (moment <= moments[column]) columnFrom[moment++ - low] = column;
  }
  const layers = Array.from({ length: count }, () => new Float64Array(moments.length + 1));
  for (let row = 0; row < first.length && first[row] < high; row++) {
    const last = first[row] + length[row];
    if (last <= low || layerOf[row] < 0) continue;
    const layer = layers[layerOf[row]];
    layer[columnFrom[Math.max(first[row], low) - low]] += size[row];
    layer[columnFrom[Math.min(last, high) - low]] -= size[row];
  }
  layers.forEach(accumulate);
  return layers.map((layer) => layer.subarray(0, moments.length));
}
