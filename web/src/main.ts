import type { DiffPage, ReportPage } from "./data";
import { note } from "./dom";
import { followSystemTheme } from "./theme";
import { unpack } from "./unpack";
import { showDiff } from "./views/diff";
import { showReport } from "./views/report";

async function start() {
  followSystemTheme();
  const page = await unpack<ReportPage | DiffPage>("page");
  if (page.kind === "diff") showDiff(page);
  else await showReport(page);
}

start().catch((error) => {
  const remedy = "Open it in a current browser, or write it again if it was cut short.";
  document.body.append(note(`This page could not be shown (${error}). ${remedy}`));
  throw error;
});
