// A flame graph, growing downwards. Opening a branch widens it, and narrows the table below.

import { drawing, fitted, type Pen } from "../canvas";
import { el, fill, tooltip } from "../dom";
import { bytes, counted, joined, percent } from "../format";
import { highestRow } from "../memory";
import type { Scene } from "../scene";
import { colour, font } from "../theme";
import { type Branch, largestFirst } from "./tree";

interface Box {
  branch: Branch;
  depth: number;
  x: number;
  width: number;
  name?: string;
}

const ROW = 25;
const TRUNK = 3;
const FEWEST_ROWS = 4; // so that the table below does not jump about

export function flameView(scene: Scene, opened: (branch: Branch) => void) {
  let top: Branch | null = null;
  let cursor: Branch | null = null;
  let boxes: Box[] = [];
  let folding = false;
  const spoken = el("span", { class: "unseen", "aria-live": "polite" });
  const label = "Flame graph. Arrow keys move, and Enter opens a branch.";

  const { canvas, redraw } = drawing(label, scene.signal, (width, newPen) => {
    boxes = top ? layOut(top, width, folding) : [];
    const pen = newPen(
      boxes.reduce((rows, box) => Math.max(rows, box.depth + 1), FEWEST_ROWS) * ROW,
    );
    for (const box of boxes) drawBox(scene, pen, box);
    const box = canvas.matches(":focus-visible") && boxes.find(({ branch }) => branch === cursor);
    Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 2 });
    if (box) pen.strokeRect(box.x + 1, box.depth * ROW + 1, box.width - 3, ROW - 4);
  });

  function open(branch: Branch) {
    top = cursor = branch;
    redraw();
    opened(branch);
  }

  function show(root: Branch, fold: boolean) {
    folding = fold;
    open(root);
  }

  const boxAt = (row: number, at: number) =>
    boxes.find(({ depth, x, width }) => depth === row && x <= at && at < x + width);
  const under = ({ offsetX, offsetY }: MouseEvent) =>
    boxAt(Math.floor(offsetY / ROW), offsetX)?.branch;
  const figures = ({ size, blocks }: Branch) =>
    joined(bytes(size), percent(size / boxes[0].branch.size), blocks && counted(blocks, "block"));

  canvas.addEventListener("mousemove", (event) => {
    const branch = under(event);
    if (!branch) return tooltip(null);
    const title = el("div", "", el("b", "", branch.name), " ", el("code", "", branch.detail));
    tooltip(event, title, figures(branch));
  });
  canvas.addEventListener("mouseleave", () => tooltip(null));
  canvas.addEventListener("click", (event) => {
    const branch = under(event);
    if (branch) open(branch === top ? (branch.parent ?? branch) : branch);
  });
  canvas.addEventListener("keydown", (event) => {
    const box = boxes.find(({ branch }) => branch === cursor);
    if (!box) return;
    const row = boxes.filter(({ depth }) => depth === box.depth);
    const moves: Record<string, Branch | null | undefined> = {
      ArrowLeft: row[row.indexOf(box) - 1]?.branch,
      ArrowRight: row[row.indexOf(box) + 1]?.branch,
      ArrowUp: boxAt(box.depth - 1, box.x)?.branch,
      ArrowDown: boxAt(box.depth + 1, box.x)?.branch,
    };
    if (event.key === "Enter") return open(box.branch);
    if (!(event.key in moves)) return;
    event.preventDefault();
    cursor = moves[event.key] ?? box.branch;
    fill(spoken, joined(cursor.name, cursor.detail, figures(cursor)));
    redraw();
  });
  for (const change of ["focus", "blur"]) canvas.addEventListener(change, redraw);
  canvas.tabIndex = 0;
  canvas.setAttribute("role", "application");
  return { element: el("div", "flame", canvas, spoken), show };
}

/** With `folding`, outer calls that all of a branch shares, as a launcher's, take one row. */
function layOut(top: Branch, fullWidth: number, folding: boolean): Box[] {
  const above = [];
  for (let at = top.parent; at; at = at.parent) above.unshift(at);
  const shown = folding && above.length > TRUNK ? [above[0], ...above.slice(1 - TRUNK)] : above;
  const boxes: Box[] = shown.map((branch, depth) => ({ branch, depth, x: 0, width: fullWidth }));
  function place(branch: Branch, depth: number, x: number, width: number) {
    const trunk = folding && branch.parent === top ? trunkOf(branch) : [];
    const skipped = trunk.length - TRUNK;
    if (skipped > 1) {
      boxes.push({ branch, depth, x, width, name: `${skipped} outer calls` });
      return place(trunk[skipped], depth + 1, x, width);
    }
    boxes.push({ branch, depth, x, width });
    let left = x;
    for (const child of largestFirst(branch)) {
      const part = (width * child.size) / branch.size;
      if (part < 1.5) break;
      place(child, depth + 1, left, part);
      left += part;
    }
  }
  place(top, shown.length, 0, fullWidth);
  return boxes;
}

function trunkOf(branch: Branch): Branch[] {
  const [child] = largestFirst(branch);
  return [branch, ...(child?.size === branch.size ? trunkOf(child) : [])];
}

/** Tinted by its largest band, over a stripe that shows all of them. */
function drawBox(scene: Scene, pen: Pen, { branch, depth, x, width, name }: Box) {
  const [y, inner] = [depth * ROW, Math.max(width - 1, 1)];
  const paints = [...scene.currentBands.map((band) => band.colour), "finding"];
  const sizes = branch.byBand;
  const largest = highestRow(sizes);
  const mixed = sizes[largest] < 0.6 * branch.size || !branch.size;
  pen.fillStyle = mixed ? colour("track") : colour(paints[largest], 0.26);
  pen.fillRect(x, y, inner, ROW - 2);
  let left = x;
  for (const [band, size] of [...sizes.entries()].sort(([, a], [, b]) => b - a)) {
    if (!size) continue;
    pen.fillStyle = colour(paints[band]);
    pen.fillRect(left, y + ROW - 5, (inner * size) / branch.size, 3);
    left += (inner * size) / branch.size;
  }
  if (width < 30) return;
  left = x + 6;
  const parts = [name ?? branch.name, bytes(branch.size), name ? "" : branch.detail];
  for (const [i, part] of parts.entries()) {
    pen.font = font(11.5, i ? 400 : 600);
    pen.fillStyle = colour("ink", i ? 0.8 : 1);
    const text = fitted(pen, part, x + inner - 4 - left);
    if (text !== part && i === 1) break;
    pen.fillText(text, left, y + 11);
    if (text !== part) break;
    left += pen.measureText(text).width + 8;
  }
}
