import type { Rank, ReportPage } from "../data";
import { button, card, el, note } from "../dom";
import { bytes, joined, number } from "../format";
import { lineView } from "./code";
import { amount, label, table } from "./table";

const OUTLIERS = 2;
const DEVICES = 4;

export function ranksView(page: ReportPage, show: (trace: number) => void) {
  const { ranks, peaks, hostPeak, traces } = page;
  if (!ranks.length) return null;
  const link = ({ rank }: Rank) =>
    traces.includes(rank)
      ? button("link", () => show(traces.indexOf(rank)), `rank ${rank}`)
      : `rank ${rank}`;
  const { element } = table<Rank>(
    "Ranks",
    [
      { title: "Rank", value: ({ rank }) => rank, cell: link },
      label("State", ({ outcome, outlierBytes }) => joined(outcome, outlierBytes && "outlier")),
      amount("Steps", ({ steps }) => steps, number),
      amount(
        "Peak",
        ({ peak }) => peak,
        (peak) => (peak ? bytes(peak) : "–"),
      ),
      amount("Findings", ({ findings }) => findings, number),
    ],
    { rows: ranks, sort: 0 },
  );
  const fullest = peaks.toSorted((a, b) => b.bytes - a.bytes).slice(0, DEVICES);
  const totals = fullest.map(({ device, bytes: size }) => `${bytes(size)} on ${device}`);
  if (hostPeak) totals.push(`${bytes(hostPeak)} of host memory`);
  const outliers = ranks.filter(({ outlierBytes }) => outlierBytes);
  outliers.sort((a, b) => b.outlierBytes - a.outlierBytes);
  return card(
    "Ranks",
    null,
    ranks.filter(({ firstToDie }) => firstToDie).map(deathView),
    element,
    totals.length > 0 && el("p", "", `The job's peak: ${totals.join(", ")}`),
    outliers.slice(0, OUTLIERS).map(outlierView),
    traces.length < ranks.length &&
      note(`Findings cover every rank that could be read; the page has views of ${traces.length}.`),
  );
}

function deathView({ rank, outcome, failedAt }: Rank) {
  const heading = el("b", "", `Rank ${rank} died first: ${outcome}`);
  return el("div", "", heading, failedAt && lineView(failedAt));
}

function outlierView({ rank, outlierBytes, outlierLines }: Rank) {
  const heading = el("b", "", `Rank ${rank} peaks ${bytes(outlierBytes)} above the typical rank`);
  const lines = outlierLines.map((line) => lineView(line, `+${bytes(line.bytes)}`));
  return el("div", "", heading, lines);
}
