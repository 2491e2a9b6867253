// One device of one trace, and what the reader has picked in it.

import type { Column, Finding, Label, Memory, Trace, WhatIf } from "./data";
import { instant, joined, number } from "./format";
import { highestMoments, highestRow, liveBlocks, rowAt } from "./memory";
import { lineOf } from "./names";
import { Store } from "./store";

export type Range = [number, number];

export interface Picks {
  grouping: number;
  axis: "time" | "order";
  range: Range;
  reserved: boolean;
  /** Layers of the timeline that were switched off in its legend. */
  hidden: number[];
  moment: number;
  block: number | null;
  finding: number | null;
  /** The change whose curve is laid over the timeline. */
  whatIf: WhatIf | null;
}

export interface Band {
  name: string;
  code: string;
  colour: string;
}

const CATEGORIES = ["parameter", "activation", "gradient", "optimizer", "temporary", "input"];
const COLOURS = 7;

export class Scene {
  readonly picks: Store<Picks>;
  readonly peak: number;
  readonly bands: Band[][];
  private liveAt = { moment: -1, blocks: [] as number[] };

  constructor(
    readonly trace: Trace,
    readonly memory: Memory,
    readonly findings: Finding[],
    readonly signal: AbortSignal,
  ) {
    const { allocated, reserved } = memory.moments;
    this.peak = memory.peak;
    this.bands = memory.groupings.map(({ name, labels }) => paint(name, labels));
    const byTime = trace.summarised.length > 0 || !isMostlyQuiet(memory);
    const axis = trace.timed && byTime ? "time" : "order";
    this.picks = new Store<Picks>({
      grouping: this.mostTelling(),
      axis,
      range: this.extent(axis),
      // A cache many times the size of what is in it would flatten the chart.
      reserved: !!reserved && reserved[highestRow(reserved)] < 3 * allocated[this.peak],
      moment: memory.ooms.at(-1)?.moment ?? this.peak,
      hidden: [],
      block: null,
      finding: null,
      whatIf: null,
    });
  }

  get xs(): Column {
    return this.memory.moments[this.picks.now.axis];
  }

  /** With a margin, in which the last moment can be seen. */
  extent(axis = this.picks.now.axis): Range {
    const xs = this.memory.moments[axis];
    const last = xs[xs.length - 1];
    return [xs[0], last + Math.max((last - xs[0]) / 100, 1)];
  }

  /** Where a time falls on the chosen axis. */
  xOf(time: number): number {
    if (this.picks.now.axis === "time") return time;
    const { time: times, order } = this.memory.moments;
    const row = rowAt(times, time);
    if (row < 0 || row === times.length - 1) return row < 0 ? order[0] : order[row];
    const share = (time - times[row]) / (times[row + 1] - times[row]);
    return order[row] + share * (order[row + 1] - order[row]);
  }

  zoomTo(from: number, to: number) {
    const [low, high] = this.extent();
    const width = Math.min(Math.max(to - from, 8), high - low);
    const start = Math.min(Math.max((from + to - width) / 2, low), high - width);
    this.picks.set({ range: [start, start + width] });
  }

  /** Picks a moment, and pans if it is out of view. */
  goTo(moment: number) {
    const [from, to] = this.picks.now.range;
    const x = this.xs[moment];
    if (x < from || x >= to) this.zoomTo(x - (to - from) / 2, x + (to - from) / 2);
    this.picks.set({ moment });
  }

  /** Goes to the moment at which a finding happened, if it has one. */
  goToFinding(finding: number) {
    const time = this.trace.findingTimes[finding];
    const failed = this.findings[finding].kind === "oom" && this.memory.ooms.at(-1);
    if (failed) this.goTo(failed.moment);
    else if (time !== null) this.goTo(Math.max(rowAt(this.memory.moments.time, time), 0));
  }

  live(moment = this.picks.now.moment): number[] {
    if (moment !== this.liveAt.moment) {
      this.liveAt = { moment, blocks: liveBlocks(this.memory, moment) };
    }
    return this.liveAt.blocks;
  }

  get highlighted(): number[] {
    const { finding } = this.picks.now;
    return finding === null ? [] : this.memory.highlights[finding];
  }

  get currentBands(): Band[] {
    return this.bands[this.picks.now.grouping] ?? [{ name: "allocated", code: "", colour: "c0" }];
  }

  /** The band of each origin. */
  get bandOf(): Column {
    const { groupings, origins } = this.memory;
    return groupings[this.picks.now.grouping]?.band ?? new Float64Array(origins.site.length);
  }

  colourOf(block: number): string {
    if (this.highlighted.includes(block)) return "finding";
    return this.currentBands[this.bandOf[this.memory.blocks.origin[block]]].colour;
  }

  /** As in "1.204 s · step 3". */
  when(time: number, moment = Math.max(rowAt(this.memory.moments.time, time), 0)): string {
    const { steps, timed } = this.trace;
    const step = rowAt(steps.begin, time);
    return joined(
      timed ? instant(time) : `event ${number(this.memory.moments.order[moment])}`,
      step >= 0 && time < steps.end[step] && `step ${steps.number[step]}`,
    );
  }

  isSummarised(moment: number): boolean {
    const time = this.memory.moments.time[moment];
    return this.trace.summarised.some(([begin, end]) => begin <= time && time < end);
  }

  whenAt(moment: number): string {
    return this.when(this.memory.moments.time[moment], moment);
  }

  /** The first grouping that divides most of the peak, or else the one that explains the most. */
  private mostTelling(): number {
    const { blocks, groupings, moments } = this.memory;
    const scores = groupings.map(({ band, labels }) => {
      let known = 0;
      for (const row of this.live(this.peak)) {
        if (band[blocks.origin[row]]) known += blocks.size[row];
      }
      const share = Math.min(known / moments.allocated[this.peak] || 0, 0.7);
      return labels.length > 1 ? share : share / 4;
    });
    return highestRow(scores);
  }
}

/** The usual categories keep their colours from one page to the next. */
function paint(grouping: string, given: Label[]): Band[] {
  const labels = given.map(lineOf).map(({ place, code }) => ({ name: place, code }));
  const usual = labels.map(({ name }) =>
    grouping === "category" ? CATEGORIES.findIndex((start) => name.startsWith(start)) : -1,
  );
  const spare = [...Array(COLOURS).keys()].filter((slot) => !usual.includes(slot));
  const bands = labels.map((label, i) => {
    const slot = usual[i] >= 0 && usual.indexOf(usual[i]) === i ? usual[i] : spare.shift();
    return { ...label, colour: `c${slot}` };
  });
  return [
    { name: `no ${grouping}`, code: "", colour: "unknown" },
    ...bands,
    { name: "others", code: "", colour: "others" },
  ];
}

/** As when imports or loading take most of the run: events then make the better axis. */
function isMostlyQuiet({ moments: { time, order } }: Memory): boolean {
  const latest = highestMoments(time, order, [time[0], time[time.length - 1] + 1], 100);
  return new Set(latest).size < 60;
}
