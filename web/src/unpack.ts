// Reads what opscope/report/html/document.py writes.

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
  const plane = (index: number) => body.subarray(offset + index * length);
  for (let index = 1; index < width; index++) addPlane(values, plane(index), 256 ** index / 2);
  if (width) addSignedPlane(values, plane(0));
  if (delta) accumulate(values);
  return values;
}

function addPlane(values: Float64Array, plane: Uint8Array, weight: number) {
  for (let i = 0; i < values.length; i++) values[i] += plane[i] * weight;
}

/** The lowest bit of the lowest byte is the sign. */
function addSignedPlane(values: Float64Array, plane: Uint8Array) {
  for (let i = 0; i < values.length; i++) {
    const magnitude = values[i] + (plane[i] >> 1);
    values[i] = plane[i] & 1 ? -magnitude - 1 : magnitude;
  }
}

export function accumulate(values: Float64Array) {
  for (let i = 1; i < values.length; i++) values[i] += values[i - 1];
}
