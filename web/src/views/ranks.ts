import type { Rank, ReportPage } from "../data";
import { button, card, note } from "../dom";
import { bytes, number } from "../format";
import { amount, label, table } from "./table";

export function ranksView({ ranks, traces }: ReportPage, show: (trace: number) => void) {
  if (!ranks.length) return null;
  const held = traces.filter((rank) => rank !== null).length;
  const link = ({ rank }: Rank) =>
    traces.includes(rank)
      ? button("link", () => show(traces.indexOf(rank)), `rank ${rank}`)
      : `rank ${rank}`;
  const { element } = table<Rank>(
    "Ranks",
    [
      { title: "Rank", value: ({ rank }) => rank, cell: link },
      label("State", ({ state }) => state),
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
  const partial =
    held > 0 &&
    held < ranks.length &&
    note(`Findings cover every rank that could be read; the page has the details of ${held}.`);
  return card("Ranks", null, element, partial);
}
