import { el } from "./dom";
import { font, onTheme } from "./theme";

export type Pen = CanvasRenderingContext2D;

/** Calls back when the element first has a width, and whenever that changes. */
export function onWidth(element: Element, signal: AbortSignal, resized: (width: number) => void) {
  let width = 0;
  const observer = new ResizeObserver(() => {
    if (element.clientWidth === width || !element.clientWidth) return;
    width = element.clientWidth;
    // Drawing can change the layout, which an observer must not do.
    requestAnimationFrame(() => signal.aborted || resized(width));
  });
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}

/** A canvas as wide as its parent. `draw` gets that width, and asks for a pen of some height. */
export function drawing(
  label: string,
  signal: AbortSignal,
  draw: (width: number, pen: (height: number) => Pen) => void,
) {
  const canvas = el("canvas", { class: "drawing", role: "img", "aria-label": label, height: 0 });
  let width = 0;
  function pen(height: number): Pen {
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    canvas.style.height = `${height}px`;
    const context = canvas.getContext("2d") as Pen;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = font();
    context.textBaseline = "middle";
    return context;
  }
  function redraw() {
    if (width) draw(width, pen);
  }
  onWidth(canvas, signal, (now) => {
    width = now;
    redraw();
  });
  onTheme(redraw, signal);
  return { canvas, redraw };
}

/** As much of the text as fits, or none if that would be too little to read. */
export function fitted(pen: Pen, text: string, width: number): string {
  if (width < 24) return "";
  const full = pen.measureText(text).width;
  if (full <= width) return text;
  const length = Math.floor((text.length * width) / full) - 2;
  return length > 2 ? `${text.slice(0, length)}…` : "";
}
