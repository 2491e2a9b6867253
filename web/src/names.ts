// What a trace's rows are called.

import type { Label, Memory, Trace } from "./data";

export const NO_LINE = "(no line)";

export const lineOf = (label: Label) =>
  typeof label === "string" ? { place: label, code: "" } : label;

export const locationOf = (trace: Trace, site: number) => trace.frames[trace.sites.location[site]];

/** Rows of `frames`, innermost first. */
export function stackOf({ calls }: Trace, call: number): number[] {
  const frames = [];
  for (let at = call; at; at = calls.parent[at]) frames.push(calls.frame[at]);
  return frames;
}

/** The user's frames and the innermost of a library; failing those, whatever comes closest. */
export function folded({ frames }: Trace, stack: number[]): number[] {
  const owners = stack.map((frame) => frames[frame].owner);
  const best = owners.reduce((a, b) => Math.min(a, b), 2);
  const inner = owners.findIndex((owner) => owner < 2);
  return stack.filter((_, i) => owners[i] === best || i === inner);
}

export function originOf(trace: Trace, { origins }: Memory, row: number) {
  const { strings, sites } = trace;
  const site = origins.site[row];
  return {
    site,
    location: locationOf(trace, site),
    op: strings[origins.op[row]],
    category: strings[origins.category[row]],
    scope: strings[sites.scope[site]],
    module: strings[origins.module[row] || sites.module[site]],
  };
}

export function tensorOf(trace: Trace, { tensors }: Memory, block: number): string {
  return trace.layouts[tensors.layout[block]];
}
