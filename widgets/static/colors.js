// From numbers to colours.

import { brief } from "./dom.js";

// Dark blue through green to yellow, rising evenly in lightness; and blue through grey to red.
const SEQUENTIAL = [
  [30, 20, 78],
  [58, 78, 140],
  [34, 142, 142],
  [98, 200, 100],
  [250, 232, 60],
];
const DIVERGING = [
  [28, 72, 156],
  [116, 166, 214],
  [244, 244, 242],
  [238, 148, 112],
  [170, 28, 44],
];
export const NON_FINITE = { NaN: [255, 0, 255], Inf: [255, 140, 0], "-Inf": [0, 220, 255] };

function ramp(stops) {
  return Array.from({ length: 256 }, (_, i) => {
    const place = (i / 255) * (stops.length - 1);
    const low = Math.min(Math.floor(place), stops.length - 2);
    return stops[low].map((value, channel) => Math.round(value + (stops[low + 1][channel] - value) * (place - low)));
  });
}

const RAMPS = new Map([SEQUENTIAL, DIVERGING].map((stops) => [stops, ramp(stops)]));

function survey(values) {
  let [least, greatest] = [Infinity, -Infinity];
  const special = new Set();
  for (let i = 0; i < values.length; i++) {
    const value = values[i];
    if (!Number.isFinite(value)) special.add(value);
    else {
      if (value < least) least = value;
      if (value > greatest) greatest = value;
    }
  }
  return { least, greatest, special: [...special].map((value) => brief(value)) };
}

/**
 * For red, green and blue. Values that look like 0 to 1 or 0 to 255 are taken so, and any others are stretched.
 * @param {Float32Array | Float64Array} values
 */
export function imageScale(values) {
  const { least, greatest, special } = survey(values);
  const full = [1, 255].find((most) => least >= 0 && greatest <= most && greatest > most / 4);
  const [low, high] = full ? [0, full] : least <= greatest ? [least, greatest] : [0, 1];
  const span = high / 2 - low / 2 || 1;
  return {
    special,
    lowLabel: brief(low, 3),
    highLabel: brief(high, 3),
    gradient: "linear-gradient(to right, #000, #fff)",
    color: (rgb) =>
      rgb.every(Number.isFinite)
        ? rgb.map((value) => (255 * (value / 2 - low / 2)) / span)
        : NON_FINITE[brief(rgb.find((value) => !Number.isFinite(value)))],
  };
}

/** Below this a number is an attention mask, such as -3.4e38, which may fill half of a slice. */
const MASKED = -1e30;

/**
 * @param {Float32Array | Float64Array} values
 * @param {boolean} clip whether masks and the most extreme 1% saturate, so that a few peaks do not hide the rest
 */
export function colorScale(values, clip) {
  const { least, greatest, special } = survey(values);
  let [low, high] = least <= greatest ? [least, greatest] : [0, 0];
  const unmasked = least < MASKED ? values.filter((value) => value >= MASKED) : [];
  const rest = survey(unmasked);
  const masked = rest.least < rest.greatest;
  if (clip && masked) [values, low] = [unmasked, rest.least];
  if (clip && values.length >= 400) {
    const stride = Math.floor(values.length / 8191) | 1;
    const spread = new Float64Array(Math.ceil(values.length / stride)).map((_, i) => values[i * stride]);
    const sample = (special.length ? spread.filter(Number.isFinite) : spread).sort();
    const [from, to] = [0.01, 0.99].map((share) => sample[Math.floor(share * sample.length)]);
    if (from < to) [low, high] = [low < 0 ? from : low, to];
  }
  const signed = low < 0 && high > 0;
  if (signed) [low, high] = [-Math.max(-low, high), Math.max(-low, high)];
  const stops = signed ? DIVERGING : SEQUENTIAL;
  const colors = RAMPS.get(stops);
  const span = high / 2 - low / 2 || 1;
  return {
    special,
    canClip: masked || values.length >= 400,
    lowLabel: (least < low ? "≤ " : "") + brief(low, 3),
    highLabel: (greatest > high ? "≥ " : "") + brief(high, 3),
    gradient: `linear-gradient(to right, ${stops.map((stop) => `rgb(${stop})`)})`,
    color: (value) =>
      Number.isFinite(value)
        ? colors[Math.round(255 * Math.min(Math.max((value / 2 - low / 2) / span, 0), 1))]
        : NON_FINITE[brief(value)],
  };
}
