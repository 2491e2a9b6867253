// Elements are built here and nowhere else, and a string only ever becomes a text node.

export type Child = Node | string | null | undefined | false | Child[];
type Attributes = Record<string, string | number | boolean>;

export function el<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: string | Attributes = "",
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  const all = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(all)) {
    if (value !== "") element.setAttribute(name, String(value));
  }
  return fill(element, children);
}

export function fill<Parent extends Element>(parent: Parent, ...children: Child[]): Parent {
  const flatten = (child: Child): (Node | string)[] =>
    Array.isArray(child) ? child.flatMap(flatten) : child ? [child] : [];
  parent.replaceChildren(...flatten(children));
  return parent;
}

export function button(attributes: string | Attributes, action: () => void, ...children: Child[]) {
  const element = el("button", attributes, children);
  element.addEventListener("click", action);
  return element;
}

/** Buttons of which one is pressed. With only one option there is nothing to show. */
export function choice(label: string, options: string[], chosen: number, on: (i: number) => void) {
  if (options.length < 2) return null;
  const buttons = options.map((option, i) =>
    button({ "aria-pressed": i === chosen }, () => press(i), option),
  );
  function press(pressed: number) {
    for (const [i, each] of buttons.entries())
      each.setAttribute("aria-pressed", `${i === pressed}`);
    on(pressed);
  }
  return el("div", { class: "choice", role: "group", "aria-label": label }, buttons);
}

export function checkbox(label: string, checked: boolean, on: (checked: boolean) => void) {
  const input = el("input", { type: "checkbox" });
  input.checked = checked;
  input.addEventListener("change", () => on(input.checked));
  return el("label", "check", input, label);
}

export function picker(label: string, options: string[], chosen: number, on: (i: number) => void) {
  if (options.length < 2) return null;
  const items = options.map((option) => el("option", "", option));
  const select = el("select", { "aria-label": label }, items);
  select.selectedIndex = chosen;
  select.addEventListener("change", () => on(select.selectedIndex));
  return el("label", "picker", label, select);
}

export function card(title: string, controls: Child, ...body: Child[]) {
  const head = el("header", "", el("h2", "", title), controls);
  return el("section", { class: "card", "aria-label": title }, head, body);
}

export function note(...text: Child[]) {
  return el("p", "note", text);
}

export function swatch(colour: string) {
  const element = el("i", "swatch");
  element.style.background = `var(--${colour})`;
  return element;
}

export function bar(share: number, colour = "accent") {
  const filled = swatch(colour);
  filled.style.width = `${100 * Math.min(Math.max(share || 0, 0), 1)}%`;
  return el("span", "bar", filled);
}

/** A list of terms, without those that have no value. */
export function facts(pairs: [string, Child][]) {
  const known = pairs.filter(([, value]) => value);
  const items = known.map(([term, value]) => [el("dt", "", term), el("dd", "", value)]);
  return items.length ? el("dl", "facts", items) : null;
}

export function tile(label: string, value: Child, detail: string) {
  return el(
    "div",
    "tile",
    el("span", "", label),
    el("b", "", value),
    el("small", { title: detail }, detail),
  );
}

const tip = el("div", { class: "tooltip", "aria-hidden": true });

export function tooltip(at: { clientX: number; clientY: number } | null, ...content: Child[]) {
  if (!at) return tip.remove();
  document.body.append(fill(tip, content));
  const { width, height } = tip.getBoundingClientRect();
  const fits = at.clientX + width + 24 < innerWidth;
  tip.style.left = `${Math.max(fits ? at.clientX + 14 : at.clientX - width - 14, 0)}px`;
  tip.style.top = `${Math.min(at.clientY + 14, innerHeight - height - 8)}px`;
}
