import { button, type Child, el } from "../dom";
import { toggleTheme } from "../theme";

export function masthead(title: Child, details: Child, ...controls: Child[]) {
  const label = "Switch between light and dark";
  return el(
    "header",
    "masthead",
    el("span", "brand", el("i"), "opscope"),
    el("h1", "", title),
    el("span", "details", details),
    controls,
    button({ class: "theme", "aria-label": label, title: label }, toggleTheme),
  );
}
