// The colours are in styles/theme.css. A canvas has to look them up, and redraw when they change.

const preference = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
const changes = new EventTarget();
const known = new Map<string, number[]>();

function setTheme(dark: boolean) {
  root.dataset.theme = dark ? "dark" : "light";
  known.clear();
  changes.dispatchEvent(new Event("change"));
}

export function followSystemTheme() {
  setTheme(preference.matches);
  preference.addEventListener("change", () => setTheme(preference.matches));
}

export const toggleTheme = () => setTheme(root.dataset.theme !== "dark");

export function onTheme(redraw: () => void, signal: AbortSignal) {
  changes.addEventListener("change", redraw, { signal });
}

function channels(name: string): number[] {
  let found = known.get(name);
  if (!found) {
    const hex = getComputedStyle(root).getPropertyValue(`--${name}`).trim().slice(1);
    const pairs = hex.length === 3 ? [...hex].map((digit) => digit + digit) : hex.match(/../g);
    found = (pairs ?? []).map((pair) => Number.parseInt(pair, 16));
    known.set(name, found);
  }
  return found;
}

/** Always opaque: a `strength` below 1 mixes it with the card behind. */
export function colour(name: string, strength = 1): string {
  const behind = channels("card");
  const mixed = channels(name).map((value, i) => behind[i] + (value - behind[i]) * strength);
  return `rgb(${mixed.map(Math.round).join(",")})`;
}

export const font = (size = 11, weight = 400) =>
  `${weight} ${size}px system-ui, "Segoe UI", "Liberation Sans", sans-serif`;
