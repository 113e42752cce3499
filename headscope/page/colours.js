// Colours, and the legends that explain them.

const ROLE_COLOURS = { // Okabe and Ito's palette, which colour-blind readers can tell apart
  induction: "#d55e00", anti_induction: "#f0e442", previous_token: "#0072b2",
  duplicate_token: "#009e73", first_token: "#999999", copying: "#56b4e9", suppression: "#cc79a7",
};
// Each ramp moves steadily in lightness, so it also reads in grey.
const RAMPS = {
  light: {
    weight: [[250, 252, 254], [183, 219, 234], [84, 163, 205], [27, 94, 160], [10, 30, 80]],
    score: [[238, 241, 245], [250, 190, 110], [200, 80, 0]],
    signed: [[11, 98, 179], [238, 241, 245], [200, 80, 0]],
  },
  dark: {
    weight: [[14, 18, 26], [30, 66, 110], [44, 135, 170], [120, 205, 190], [245, 250, 200]],
    score: [[37, 46, 60], [170, 95, 30], [255, 185, 100]],
    signed: [[110, 180, 255], [37, 46, 60], [255, 165, 80]],
  },
};

const isDark = () => document.documentElement.dataset.theme === "dark";
const rampOf = (name) => RAMPS[isDark() ? "dark" : "light"][name];
const css = (colour) => `rgb(${colour})`;
const gradient = (name) => `linear-gradient(to right, ${rampOf(name).map(css)})`;

function colourAt(name, share) {
  const stops = rampOf(name);
  const place = Math.min(Math.max(share, 0), 1) * (stops.length - 1);
  const below = Math.min(Math.floor(place), stops.length - 2);
  return stops[below].map((x, i) => Math.round(x + (stops[below + 1][i] - x) * (place - below)));
}

// On a square-root scale, since most weights are small.
const weightColour = (weight) => colourAt("weight", Math.sqrt(weight));

const palettes = new Map();
// `weights` is a square of `side`; a negative one is left clear.
function paint(canvas, weights, side) {
  if (!palettes.has(isDark())) {
    const bytes = Array.from({ length: 256 }, (_, i) => [...colourAt("weight", i / 255), 255]);
    palettes.set(isDark(), new Uint32Array(new Uint8Array(bytes.flat()).buffer));
  }
  const palette = palettes.get(isDark());
  const image = new ImageData(side, side);
  const pixels = new Uint32Array(image.data.buffer);
  for (let i = 0; i < pixels.length; i++) {
    if (weights[i] >= 0) pixels[i] = palette[Math.min(255, Math.round(255 * Math.sqrt(weights[i])))];
  }
  canvas.width = canvas.height = side;
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// Black or white reaches 4.5 to 1 on any colour, and no softer pair does.
function inkOn(colour) {
  const [red, green, blue] = colour.map((x) => (x <= 10 ? x / 3294.6 : ((x / 255 + 0.055) / 1.055) ** 2.4));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 ? "#000" : "#fff";
}

function shade(target, colour) {
  Object.assign(target.style, { background: colour ? css(colour) : "", color: colour ? inkOn(colour) : "" });
}

// A scale has `reach`, the largest size of its values, and may be `signed`.
function colourOf(value, { reach, signed }) {
  const share = reach ? value / reach : 0;
  return signed ? colourAt("signed", (share + 1) / 2) : colourAt("score", share);
}

const ramp = (name) => element("span", { className: "ramp", style: `background:${gradient(name)}` });

function legendOf(scale, values) {
  if (values.every((value) => value == null)) return ["There are no values here."];
  if (!scale.reach) return ["Every value is 0."];
  const ends = [scale.signed ? -scale.reach : 0, scale.reach].map((end) => formatted(end, scale));
  return [element("span", { className: "range" }, ends[0], ramp(scale.signed ? "signed" : "score"), ends[1])];
}

const swatch = (role) => element("span", { className: "swatch", style: `background:${ROLE_COLOURS[role]}` });
