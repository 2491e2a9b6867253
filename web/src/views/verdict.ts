import type { Finding, ReportPage } from "../data";
import { button, type Child, el, facts, note } from "../dom";
import { bytes, capital, counted, joined } from "../format";
import type { Store } from "../store";
import { excerptView, lineView, prose, relatedView } from "./code";

export interface Chosen {
  finding: number | null;
}

const TITLES: Record<string, string> = { oom: "Out of memory", nonfinite: "NaN or infinity" };

export const titleOf = (kind: string) => TITLES[kind] ?? capital(kind.replaceAll("_", " "));

export function verdictView(page: ReportPage, chosen: Store<Chosen>) {
  const { findings, notAnalysed, caveats, suppressed, explainedGrowth } = page;
  const blindSpots = notAnalysed.map(({ kinds, reason }) =>
    note(el("b", "", kinds.join(", ")), ": ", prose(reason)),
  );
  const unseen = notAnalysed.reduce((sum, { kinds }) => sum + kinds.length, 0);
  const clean = unseen ? "No findings in what could be analysed" : "No findings";
  const limits = el("details", "", el("summary", "", `Not analysed: ${counted(unseen, "kind")}`));
  limits.append(...blindSpots);
  limits.open = !findings.length;
  return el(
    "section",
    { class: "findings", "aria-label": "Findings" },
    findings.map((finding, index) => findingView(finding, index, chosen)),
    !findings.length && el("h2", `card clean ${unseen ? "" : "wholly"}`, clean),
    caveats.map((caveat) => el("p", "caveat", prose(caveat))),
    suppressed > 0 && note(`${counted(suppressed, "finding")} suppressed`),
    explainedGrowth.length > 0 && growthView(explainedGrowth),
    unseen > 0 && limits,
  );
}

function growthView(growth: ReportPage["explainedGrowth"]) {
  const rows = growth.map(({ location, bytes: size, details }) =>
    note(location && lineView(location), el("b", "", bytes(size)), ": ", prose(details)),
  );
  return el("details", "", el("summary", "", `Growth that is no leak: ${growth.length}`), rows);
}

function findingView(finding: Finding, index: number, chosen: Store<Chosen>) {
  const { bytes: size, bytesPerStep } = finding;
  const amount = bytesPerStep > 0 ? `+${bytes(bytesPerStep)} a step` : size > 0 && bytes(size);
  const head = button(
    "head",
    () => chosen.set({ finding: chosen.now.finding === index ? null : index }),
    el("span", `badge ${finding.severity}`, finding.severity),
    el("b", "", titleOf(finding.kind)),
    el("span", "amount", joined(finding.where, amount)),
    el("span", "message", prose(finding.message)),
  );
  const body = el("div", "body", evidenceView(finding));
  chosen.show(["finding"], () => {
    // With none chosen, the worst one stays open.
    body.hidden = (chosen.now.finding ?? 0) !== index;
    head.setAttribute("aria-pressed", `${chosen.now.finding === index}`);
    head.setAttribute("aria-expanded", `${!body.hidden}`);
  });
  return el("article", `card finding ${finding.severity}`, head, body);
}

function evidenceView({ location, holder, related, evidence, remedy }: Finding): Child {
  const links = holder?.split(" -> ").map((link) => el("li", "", el("code", "", link)));
  return [
    location && excerptView(location),
    related.map(relatedView),
    facts([
      ["held by", links && el("ol", "holder", links)],

      ...evidence,
    ]),
    remedy && el("p", "remedy", el("b", "", "Fix"), el("span", "", prose(remedy))),
  ];
}
