// What opscope.report.html sends: see also analysis/overview/payload.py.
// Times are nanoseconds since the trace began. A column named for a table (`site`, `layout`) holds
// its rows, and a column of names holds rows of `strings`.

export type Column = Float64Array;
type Columns<Name extends string> = Record<Name, Column>;

export interface Line {
  place: string;
  code: string;
}

/** A name, or a line of the program. */
export type Label = string | Line;

export interface Finding {
  kind: string;
  severity: string;
  message: string;
  ranks: number[];
  where: string;
  device: string | null;
  bytes: number;
  bytesPerStep: number;
  location: (Line & { line: number }) | null;
  related: (Line & { role: string })[];
  holder: string | null;
  remedy: string | null;
  evidence: [string, string][];
}

export interface Rank {
  rank: number;
  outcome: string;
  firstToDie: boolean;
  failedAt: Line | null;
  steps: number;
  peak: number;
  findings: number;
  outlierBytes: number;
  outlierLines: (Line & { bytes: number })[];
}

export interface ReportPage {
  kind: "report";
  name: string;
  format: string;
  state: string;
  duration: number | null;
  counts: Record<"ops" | "allocations" | "steps" | "kernels", number>;
  findings: Finding[];
  explainedGrowth: { location: Line | null; bytes: number; details: string }[];
  suppressed: number;
  notAnalysed: { kinds: string[]; reason: string }[];
  caveats: string[];
  ranks: Rank[];
  /** Of the whole job, where ranks share a device. */
  peaks: { device: string; bytes: number }[];
  hostPeak: number | null;
  /** The rank of each trace that the page holds. */
  traces: (number | null)[];
}

export interface Grouping {
  name: string;
  labels: Label[];
  /** For each origin. Band 0 is "unknown", then come the labelled ones, and last "others". */
  band: Column;
}

export interface Memory {
  /** A gap in `order` means that moments were left out there. */
  moments: Columns<"time" | "order" | "allocated"> & { reserved: Column | null };
  /** A moment. */
  peak: number;
  /** In order of `first`, and live for `length` moments. A row with `summed` stands for many. */
  blocks: Columns<"first" | "length" | "size" | "summed" | "origin" | "freeSite" | "process"> &
    Columns<"allocLag" | "freeLag" | "earlier" | "freed" | "address" | "addressTop">;
  origins: Columns<"site" | "op" | "category" | "module">;
  /** For each block. Its `usesShown` rows of `uses` follow those of the block before. */
  tensors: Columns<"layout" | "uses" | "usesShown">;
  uses: Columns<"op" | "role">;
  ops: Columns<"time" | "name" | "site">;
  groupings: Grouping[];
  segments: Segments | null;
  ooms: { moment: number; size: number }[];
  /** The blocks of each finding. */
  highlights: number[][];
  /** For each finding: whether it has more blocks than those. */
  someHighlights: boolean[];
  allBlocks: number;
  everyBlock: boolean;
}

/** In order of process and address. */
export type Segments = Columns<"first" | "last" | "size" | "address" | "process" | "expandable"> & {
  leftOut: number;
};

export interface Cost {
  name: string;
  calls: number;
  time_ns: number;
  allocated_bytes?: number;
}

export interface Rows<Row> {
  rows: Row[];
  leftOut: number;
}

export interface Amount {
  label: Label;
  bytes: number;
  shapes: string;
}

export interface Host extends Columns<"time" | "resident"> {
  /** Those that change most. */
  kinds: Record<string, Column>;
  atPeak: Amount[];
  limit: number | null;
}

export interface StepTime {
  typical_ns: number;
  by_phase: Record<string, number>;
  by_activity: Record<string, number>;
  /** The longest. */
  by_line: (Line & { activity: string; time_ns: number })[];
  host_only: boolean;
}

export interface Peak {
  allocated: number;
  reserved: number | null;
  driver: number | null;
  capacity: number | null;
  final: number;
  approximate: boolean;
  lowerBound: boolean;
  time: number | null;
  step: number | null;
  op: string | null;
  /** By "line", "module" and so on. Each adds up to the peak. */
  divisions: Record<string, Amount[]>;
}

export type TaskKind = "compute" | "communication" | "copy";

export interface DeviceTime extends Record<TaskKind | "span" | "exposed" | "idle", number> {
  kernels: Rows<Cost>;
  operators: Rows<Cost>;
  streams: Rows<Cost>;
  activity: { begin: number; end: number; busy: Partial<Record<TaskKind, Column>> } | null;
}

export interface WhatIf {
  change: string;
  peak: number;
  how: string;
  cost: string;
  /** It is the cheapest that does. */
  fits: boolean;
  begin: number;
  end: number;
  /** The highest in equal shares of the time between those two. */
  levels: Column;
}

export interface Device {
  name: string;
  peak: Peak | null;
  memory: Memory | null;
  stepMemory: Columns<"step" | "allocated" | "peak"> | null;
  time: DeviceTime | null;
  whatIf: WhatIf[];
}

export interface Overview {
  timed: boolean;
  hasUses: boolean;
  devices: Device[];
  host: Host | null;
  stepTime: StepTime | null;
  steps: Columns<"begin" | "end" | "number"> & { leftOut: number };
  marks: Columns<"time" | "name"> & { leftOut: number };
  operators: Rows<Cost>;
  /** The spans of time whose short-lived blocks are not known. */
  summarised: [number, number][];
  /** How its main process failed, as in "was killed by SIGKILL". */
  death: string | null;
  /** For the findings that happened at one moment. */
  findingTimes: (number | null)[];
  catalogue: Catalogue;
}

export type Trace = Overview & Catalogue;

export interface Frame extends Line {
  name: string;
  /** 0 for the user's code, 1 for a library and 2 for torch or Python. */
  owner: number;
}

export interface Catalogue {
  /** `stack` and `forward` are rows of `calls`, and `location` is a row of `frames`; 0 is none. */
  sites: Columns<"stack" | "forward" | "location" | "module" | "scope" | "node">;
  calls: Columns<"parent" | "frame">;
  frames: Frame[];
  layouts: string[];
  strings: string[];
}

export interface Change {
  name: string;
  note: string;
  code: string;
  a: number;
  b: number;
}

export interface MemoryChange {
  a: number;
  b: number;
  by: Record<string, Rows<Change>>;
}

export interface DeviceChange {
  name: string;
  peak: MemoryChange;
  end: MemoryChange;
  curves: Columns<"a" | "b">;
}

export interface Entry extends Line {
  index: number;
  name: string;
  step: number | null;
  allocated: number;
  level: number;
}

export interface Alignment {
  of: string;
  matched: number;
  onlyA: number;
  onlyB: number;
  partings: { title: string; a: Entry | null; b: Entry | null }[];
  differences: (Change & { count: number; place: string })[];
}

export interface OpChange extends Record<`${"a" | "b"}_${OpMeasure}`, number> {
  name: string;
}
type OpMeasure = "calls" | "allocated_bytes" | "time_ns";

/** Where the values of two runs part. A bar's `height` is from 0 to 1, on a logarithmic scale. */
export interface Values {
  headline: string;
  sides: { line: { place: string; code: string } | null; text: string }[];
  remarks: string[];
  plots: { title: string; bars: { name: string; difference: number; height: number }[] }[];
}

export interface DiffPage {
  kind: "diff";
  sides: { name: string; step: number | null; ops: number; allocations: number }[];
  devices: DeviceChange[];
  values: Values | null;
  operators: Rows<OpChange>;
  alignment: Alignment | null;
  caveats: string[];
}
