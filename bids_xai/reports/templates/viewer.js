// The three-plane viewer. Positions are RAS millimetres; figures.py packs the volumes.
"use strict";
const KEY = JSON.parse(document.getElementById("colour-key").textContent);
const GREYS = new Uint32Array(Uint8Array.from({ length: 1024 }, (_, i) => (i % 4 < 3 ? i >> 2 : 255)).buffer);
const IN_PLANE = [[1, 2], [0, 2], [0, 1]];
const PIXELS_PER_MM = 4;

const newCanvas = (width, height) => Object.assign(document.createElement("canvas"), { width, height });
const minus = (text) => String(text).replaceAll("-", "−");

// The picture is a mosaic of axial slices.
async function unpack(packed) {
  const image = new Image();
  await new Promise((onload, onerror) => Object.assign(image, { onload, onerror, src: packed.source }));
  const context = newCanvas(image.width, image.height).getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0);
  const pixels = context.getImageData(0, 0, image.width, image.height).data;
  const bytes = new Uint8Array(new Uint32Array(pixels.buffer)); // the first byte of each
  const [nx, ny] = packed.shape, columns = image.width / nx;
  const voxel = ([i, j, k]) => bytes[(Math.floor(k / columns) * ny + j) * image.width + (k % columns) * nx + i];
  const index = (point) => point.map((mm, axis) => Math.floor((mm - packed.corner[axis]) / packed.spacing[axis]));
  const holds = (at, axis) => at[axis] >= 0 && at[axis] < packed.shape[axis];
  return { ...packed, voxel, index, holds };
}

// One slice's voxels, row by row from the bottom; null beyond the volume.
function cut(volume, axis, point) {
  const at = volume.index(point), [u, v] = IN_PLANE[axis];
  if (!volume.holds(at, axis)) return null;
  const width = volume.shape[u], height = volume.shape[v], codes = new Uint8Array(width * height);
  for (at[v] = 0; at[v] < height; at[v]++)
    for (at[u] = 0; at[u] < width; at[u]++) codes[at[v] * width + at[u]] = volume.voxel(at);
  const box = [volume.corner[u], volume.corner[v], width * volume.spacing[u], height * volume.spacing[v]];
  return { width, height, codes, box };
}

function paint(context, slice, colours) {
  const canvas = newCanvas(slice.width, slice.height);
  const bytes = new Uint8ClampedArray(Uint32Array.from(slice.codes, (code) => colours[code]).buffer);
  canvas.getContext("2d").putImageData(new ImageData(bytes, slice.width), 0, 0);
  context.imageSmoothingEnabled = colours === GREYS;
  context.drawImage(canvas, ...slice.box);
}

function outline(context, { width, height, codes, box }) {
  const seen = (i, j) => i >= 0 && i < width && j >= 0 && j < height && codes[j * width + i] !== KEY.unseen;
  const dx = box[2] / width, dy = box[3] / height;
  context.fillStyle = "#fff";
  for (let j = 0; j <= height; j++)
    for (let i = 0; i <= width; i++) {
      if (Math.floor((i * dx + j * dy) / Math.max(2, dx)) % 3 === 0) continue;
      const x = box[0] + i * dx - 0.25, y = box[1] + j * dy - 0.25;
      if (seen(i, j) !== seen(i - 1, j)) context.fillRect(x, y, 0.5, dy);
      if (seen(i, j) !== seen(i, j - 1)) context.fillRect(x, y, dx, 0.5);
    }
}

function crosshair(context, x, y) {
  context.fillStyle = "#7dffb0b0";
  for (const start of [-403, 3]) {
    context.fillRect(x + start, y - 0.2, 400, 0.4);
    context.fillRect(x - 0.2, y + start, 0.4, 400);
  }
}

const codeAt = (volume, point, outside) => {
  const at = volume.index(point);
  return at.every((_, axis) => volume.holds(at, axis)) ? volume.voxel(at) : outside;
};

// The whole-mm point nearest to `point` that has `label`; `point` if no voxel has it. The atlas
// here is coarser than the one that located the peak, so a peak at a border can lie in another region.
function findNearestInRegion(labels, label, point) {
  if (codeAt(labels, point, 0) === label) return point;
  const getFirstMm = (index, axis) => Math.ceil(labels.corner[axis] + index * labels.spacing[axis]);
  const at = [0, 0, 0];
  let nearest = point, minDistance = Infinity;
  for (at[2] = 0; at[2] < labels.shape[2]; at[2]++)
    for (at[1] = 0; at[1] < labels.shape[1]; at[1]++)
      for (at[0] = 0; at[0] < labels.shape[0]; at[0]++) {
        if (labels.voxel(at) !== label) continue;
        const candidate = at.map((index, axis) => Math.min(Math.max(point[axis], getFirstMm(index, axis)), getFirstMm(index + 1, axis) - 1));
        const distance = Math.hypot(...candidate.map((mm, axis) => mm - point[axis]));
        if (distance < minDistance) [nearest, minDistance] = [candidate, distance];
      }
  return nearest;
}

function describe(map, point) {
  const code = codeAt(map, point, KEY.unseen);
  if (code === KEY.unseen) return "outside the field of view";
  const level = (code % KEY.doubtful) - KEY.levels;
  if (level === 0) return "about 0";
  const excess = map.excess ? 2 ** (codeAt(map.excess, point, 0) / KEY.excessSteps) : 1;
  const value = minus(Number(((level / KEY.levels) * map.limit * excess).toPrecision(2)));
  const doubt = code >= KEY.doubtful ? " (uncertain)" : "";
  return (level > 0 ? `about +${value}, toward ${map.classes[1]}` : `about ${value}, toward ${map.classes[0]}`) + doubt;
}

// `threshold` is a share of the scale, and `opacity` a factor.
function colours(threshold, opacity) {
  const bytes = Uint8ClampedArray.from(KEY.palette);
  for (let code = 0; code < KEY.unseen; code++)
    bytes[4 * code + 3] *= Math.abs((code % KEY.doubtful) - KEY.levels) < threshold * KEY.levels ? 0 : opacity;
  return new Uint32Array(bytes.buffer);
}

// Resolves to a function that moves the viewer to the region of a link.
async function start(viewer) {
  const data = JSON.parse(viewer.querySelector("script").textContent);
  const [anatomy, labels] = await Promise.all([Promise.all(data.anatomy.map(unpack)), data.labels && unpack(data.labels)]);
  const all = (selector) => [...viewer.querySelectorAll(selector)];
  const [menu, threshold, opacity, readout] = all(".controls :is(select, input, output)");
  const canvases = all("canvas"), sliders = all(".plane input"), maps = [];
  const size = data.high.map((high, axis) => high - data.low[axis]);
  let point = data.start.map(Math.round), map;

  function drawPlane(canvas, axis) {
    const [u, v] = IN_PLANE[axis], context = canvas.getContext("2d");
    const frame = [data.low[u], data.low[v], size[u], size[v]];
    context.setTransform(PIXELS_PER_MM, 0, 0, -PIXELS_PER_MM, -data.low[u] * PIXELS_PER_MM, data.high[v] * PIXELS_PER_MM);
    context.fillStyle = "#000";
    context.fillRect(...frame);
    for (const slice of anatomy.map((layer) => cut(layer, axis, point))) if (slice) paint(context, slice, GREYS);
    const slice = cut(map, axis, point), shade = new Path2D();
    shade.rect(...frame);
    if (slice) shade.rect(...slice.box);
    context.fillStyle = `rgba(0, 0, 0, ${KEY.palette[4 * KEY.unseen + 3] / 255})`;
    context.fill(shade, "evenodd");
    if (slice) paint(context, slice, colours(threshold.value / 100, opacity.value / 100));
    if (slice) outline(context, slice);
    crosshair(context, point[u], point[v]);
  }

  function draw() {
    point = point.map((mm, axis) => Math.min(Math.max(Math.round(mm), sliders[axis].min), sliders[axis].max));
    canvases.forEach(drawPlane);
    sliders.forEach((slider, axis) => (slider.value = point[axis]));
    const place = point.map((mm, axis) => `${"xyz"[axis]} = ${minus(mm)}`).join(", ");
    const region = labels?.names[codeAt(labels, point, 0)];
    const hidden = threshold.value > 0 ? ` · below ${Number(((threshold.value / 100) * map.limit).toPrecision(2))} is hidden` : "";
    readout.value = `${region ? `${region}, ` : ""}${place}: ${describe(map, point)}${hidden}`;
  }

  async function showMap() {
    const chosen = menu.selectedIndex, packed = data.maps[chosen];
    maps[chosen] ??= { ...(await unpack(packed)), excess: packed.excess && (await unpack(packed.excess)) };
    if (chosen !== menu.selectedIndex) return;
    map = maps[chosen];
    all(".legend").forEach((legend, index) => (legend.hidden = index !== chosen));
    draw();
  }

  canvases.forEach((canvas, axis) => {
    const [u, v] = IN_PLANE[axis];
    Object.assign(canvas, { width: size[u] * PIXELS_PER_MM, height: size[v] * PIXELS_PER_MM });
    canvas.closest(".plane").style.flexGrow = size[u] / size[v];
    Object.assign(sliders[axis], { min: Math.ceil(data.low[axis]), max: Math.floor(data.high[axis]) });
  });
  await showMap();
  canvases.forEach((canvas, axis) => {
    const [u, v] = IN_PLANE[axis];
    sliders[axis].oninput = () => { point[axis] = sliders[axis].valueAsNumber; draw(); };
    canvas.onclick = (event) => {
      const box = canvas.getBoundingClientRect();
      point[u] = data.low[u] + (size[u] * (event.clientX - box.left)) / box.width;
      point[v] = data.high[v] - (size[v] * (event.clientY - box.top)) / box.height;
      draw();
    };
    // A dragging finger is left to scroll the page.
    canvas.onpointermove = (event) => { if (event.buttons === 1 && event.pointerType !== "touch") canvas.onclick(event); };
    canvas.onkeydown = (event) => {
      const moves = { ArrowLeft: [u, -1], ArrowRight: [u, 1], ArrowDown: [v, -1], ArrowUp: [v, 1], PageDown: [axis, -1], PageUp: [axis, 1] };
      const [along, step] = moves[event.key] ?? [];
      if (!step || event.altKey) return;
      event.preventDefault();
      point[along] += step * (event.shiftKey ? 5 : 1);
      draw();
    };
  });
  menu.onchange = showMap;
  threshold.oninput = opacity.oninput = draw;
  return async (link) => {
    point = link.point.split(" ").map(Number).map(Math.round);
    if (labels && link.label) point = findNearestInRegion(labels, Number(link.label), point);
    const units = menu.selectedOptions[0].dataset.units;
    const options = [...menu.options].filter((option) => option.dataset.map === link.map);
    (options.find((option) => option.dataset.units === units) ?? options[0]).selected = true;
    await showMap();
    canvases[1].focus({ preventScroll: true });
  };
}

// A viewer unpacks its volumes only when it comes near the screen, so many visits open at once.
for (const viewer of document.querySelectorAll(".viewer")) {
  let started;
  const ready = () => (started ??= start(viewer));
  new IntersectionObserver((entries) => entries.some((entry) => entry.isIntersecting) && ready(), { rootMargin: "900px" }).observe(viewer);
  for (const button of viewer.closest(".scan").querySelectorAll(".jump"))
    button.onclick = async () => {
      await (await ready())(button.dataset);
      viewer.scrollIntoView({ block: "nearest" });
    };
}
