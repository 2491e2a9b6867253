// Reads what opscope/report/html/packing.py writes.

export async function unpack<T>(id: string): Promise<T> {
  const text = atob(document.getElementById(id)?.textContent ?? "");
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  const headLength = new DataView(buffer).getUint32(0, true);
  const head = new TextDecoder().decode(new Uint8Array(buffer, 4, headLength));
  const body = new Uint8Array(buffer, 4 + headLength);
  return JSON.parse(head, (_, value) => (value?.$column ? column(body, value.$column) : value));
}

function column(body: Uint8Array, [offset, length, width, delta]: number[]): Float64Array {
  const values = new Float64Array(length);
  if (!width) return values;
  let previous = 0;
  for (let i = 0; i < length; i++) {
    let high = 0;
    for (let plane = width - 1; plane > 0; plane--) {
      high = high * 256 + body[offset + plane * length + i];
    }
    const low = body[offset + i];
    const magnitude = high * 128 + (low >> 1);
    values[i] = previous + (low & 1 ? -magnitude - 1 : magnitude);
    if (delta) previous = values[i];
  }
  return values;
}
