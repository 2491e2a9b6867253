const SIZES = ["B", "KiB", "MiB", "GiB", "TiB"];
const TIMES: [string, number][] = [
  ["h", 3.6e12],
  ["min", 6e10],
  ["s", 1e9],
  ["ms", 1e6],
  ["µs", 1e3],
  ["ns", 1],
];
const grouped = new Intl.NumberFormat("en");

/** A tie goes to the even digit, as in the terminal's report. */
function tenths(value: number): string {
  return (value % 1 === 0.25 ? value - 0.05 : value).toFixed(1);
}

const sizePower = (size: number) =>
  Math.min(Math.floor(Math.log2(Math.max(Math.abs(size), 1)) / 10), SIZES.length - 1);

export function bytes(size: number): string {
  const power = sizePower(size);
  return power > 0 ? `${tenths(size / 1024 ** power)} ${SIZES[power]}` : `${size} B`;
}

/** For an axis, whose ticks are multiples of a power of two. */
export function roundBytes(size: number): string {
  const power = sizePower(size);
  return `${Number((size / 1024 ** power).toFixed(3))} ${SIZES[power]}`;
}

function timeUnit(ns: number): [string, number] {
  return TIMES.find(([, scale]) => Math.abs(ns) >= scale) ?? ["ns", 1];
}

export function duration(ns: number): string {
  const [unit, scale] = timeUnit(ns);
  return `${(ns / scale).toFixed(scale > 1 ? 1 : 0)} ${unit}`;
}

/** A time since the start, to the millisecond or better however long the run. */
export function instant(ns: number): string {
  const [unit, scale] = timeUnit(Math.min(ns, 1e9));
  return `${(ns / scale).toFixed(scale > 1 ? 3 : 0)} ${unit}`;
}

/** Labels in one unit, with just enough digits to tell neighbours apart. */
export function timeTicks(ticks: number[], gap: number): string[] {
  const [unit, scale] = timeUnit(Math.min(ticks.at(-1) ?? 0, 1e9));
  const digits = Math.max(Math.ceil(-Math.log10(gap / scale) - 1e-9), 0);
  return ticks.map((tick) => `${(tick / scale).toFixed(digits)} ${unit}`);
}

export const number = (value: number) => grouped.format(value);
export const counted = (n: number, noun: string) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const signed = (change: number, show = bytes) =>
  change ? `${change > 0 ? "+" : "−"}${show(Math.abs(change))}` : "0";
export const capital = (text: string) => text.charAt(0).toUpperCase() + text.slice(1);
export const joined = (...parts: unknown[]) => parts.filter(Boolean).join(" · ");

export function percent(share: number): string {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * (share || 0))}%`;
}

/** Paths of files and of modules differ most at their ends. */
export function tail(path: string, length: number): string {
  if (path.length <= length) return path;
  const end = path.slice(1 - length);
  return `…${end.replace(/^[^./]*[./](?=.{8})/, "")}`;
}
