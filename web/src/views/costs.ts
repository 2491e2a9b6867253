// The operator and kernel tables.

import type { Cost, DeviceTime, Rows, Trace } from "../data";
import { card, choice, el, fill, note } from "../dom";
import { bytes, duration, number } from "../format";
import { amount, type Field, label, share, table } from "./table";

function costTable(name: string, noun: string, { rows, leftOut }: Rows<Cost>) {
  const total = rows.reduce((sum, { time_ns }) => sum + time_ns, 0);
  const fields: Field<Cost>[] = [
    label(noun, (cost) => cost.name, "wide"),
    amount("Calls", (cost) => cost.calls, number),
    amount("Time", (cost) => cost.time_ns, duration),
    share((cost) => cost.time_ns / total || 0),
    amount("Mean", (cost) => cost.time_ns / cost.calls, duration),
  ];
  if (rows.some((cost) => cost.allocated_bytes)) {
    fields.push(amount("Allocated", (cost) => cost.allocated_bytes ?? 0, bytes));
  }
  return table(name, fields, { rows, leftOut, sort: 2 });
}

export function operatorsView({ operators, devices }: Trace) {
  if (!operators.rows.length) return null;
  const { element, search } = costTable("Operators", "Operator", operators);
  const about = devices.every(({ name }) => name.startsWith("cpu"))
    ? "Time includes nested operators"
    : "Host time (launch): a device runs the kernels later";
  return card("Operators", [note(about), search], element);
}

export function kernelsView(time: DeviceTime) {
  const nouns = ["Kernel", "Operator", "Stream"];
  const [body, searchSlot] = [el("div"), el("div", "slot")];
  function show(index: number) {
    const costs = [time.kernels, time.operators, time.streams][index];
    const { element, search } = costTable("Kernels", nouns[index], costs);
    fill(body, element);
    fill(searchSlot, search);
  }
  show(0);
  return card("Kernels", [choice("Sum kernels by", nouns, 0, show), searchSlot], body);
}
