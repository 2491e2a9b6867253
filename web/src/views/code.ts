// Source text, with just enough colour to be read as Python.

import type { Line } from "../data";
import { type Child, el } from "../dom";
import { tail } from "../format";

const KEYWORDS =
  "and|as|assert|async|await|break|class|continue|def|del|elif|else|except|finally|for|from|" +
  "if|import|in|is|lambda|not|or|pass|raise|return|try|while|with|yield|None|True|False";
const TOKEN = new RegExp(`(#.*|"[^"]*"|'[^']*'|\\b(?:${KEYWORDS}|\\d[\\d_.e]*)\\b)`);

export function code(text: string) {
  const kind = (token: string) =>
    token[0] === "#" ? "comment" : /^["'\d]/.test(token) ? "literal" : "keyword";
  const parts = text.split(TOKEN).map((part, i) => (i % 2 ? el("span", kind(part), part) : part));
  return el("code", "", parts);
}

/** A long path loses its start. With no source at hand, the function's name stands in for it. */
export function lineView({ place, code: text, name }: Line & { name?: string }, remark = "") {
  const parts = [
    el("span", "place", tail(place, text ? 24 : 36)),
    remark && ` (${remark})`,
    text ? [" ", code(text)] : name && [" ", el("code", "", `in ${name}`)],
  ];
  return el("span", { class: "line", title: `${place}  ${text}` }, parts);
}

export function excerptView({ place, line, code: text }: Line & { line: number }) {
  const row = text && el("div", "at", el("span", "number", `${line}`), code(text));
  return el("figure", "excerpt", el("figcaption", "place", place), row);
}

export function relatedView({ role, place, code: text }: Line & { role: string }) {
  const caption = el("figcaption", "", el("span", "note", `${role} `), el("span", "place", place));
  return el("figure", "excerpt related", caption, text && code(text));
}

/** A sentence in which `backticks` mark code. */
export function prose(text: string): Child {
  return text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? el("code", "inline", part) : part));
}
