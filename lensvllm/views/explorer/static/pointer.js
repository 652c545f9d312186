// Turns clicks, keys and hovering on panels into changes of focus. The panels come as markup.

const grids = new WeakMap();

function gridOf(area) {
  if (!grids.has(area)) {
    const grid = JSON.parse(area.dataset.grid);
    if (grid.values) grid.values = new Uint16Array(bytesOf(grid.values).buffer);
    grids.set(area, grid);
  }
  return grids.get(area);
}

function bytesOf(base64) {
  return Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
}

function cellAt(area, event) {
  const grid = gridOf(area);
  const box = area.getBoundingClientRect();
  const place = (offset, length, items) =>
    Math.min(Math.max(Math.floor((offset / length) * items.length), 0), items.length - 1);
  const row = place(event.clientY - box.top, box.height, grid.layers);
  return { grid, row, place: place(event.clientX - box.left, box.width, grid.columns) };
}

function cellName(grid, layer, column) {
  const name = grid.titles?.[column] ?? (column < 0 ? "norm" : `${grid.noun} ${column}`);
  return `${grid.flat ? grid.view : `Layer ${layer}`}, ${name}`;
}

function describe({ grid, row, place }) {
  const column = grid.columns[place];
  const name = cellName(grid, grid.layers[row], column);
  const mean = grid.means?.[row * grid.columns.length + place];
  if (mean !== undefined) return `${name}\n${mean ? `mean ${mean}` : "no value"}`;
  if (grid.visits) {
    const weight = grid.visits[row][column];
    return `${name}\n${weight ? `weight ${weight}` : "not chosen"}`;
  }
  if (column < 0) return `${name}\nmedian ${grid.norms[row]}`;
  const code = grid.values?.[row * grid.columns.length + place];
  if (code === undefined) return name;
  const value = grid.low + code * grid.step;
  if (grid.leaders) {
    const leader = grid.names[grid.leaders[row * grid.columns.length + place]];
    return `${name}\n${value ? `${leader} leads by ${(value * 100).toFixed(1)} points` : "a tie"}`;
  }
  if (!grid.chance) return `${name}\nmean ${value.toFixed(2)} ${grid.unit}`;
  const times = (value / grid.chance).toFixed(2);
  return `${name}\n${(value * 100).toFixed(1)}% of the tokens, ${times} times chance`;
}

function tokenAt(span) {
  const request = Number(span.closest("[data-request]").dataset.request);
  return { token: [request, Number(span.dataset.position)] };
}

function actionOf(target, event) {
  if (target.dataset.set) return JSON.parse(target.dataset.set);
  if (target.dataset.position) return tokenAt(target);
  const { grid, row, place } = cellAt(target, event);
  return { view: grid.view, layer: grid.layers[row], column: grid.columns[place] };
}

function listen(root, send) {
  const tip = root.appendChild(document.createElement("div"));
  tip.className = "lens-tip";
  root.tabIndex = 0;

  root.addEventListener("click", (event) => {
    const target = event.target.closest("[data-set], [data-position], [data-grid]");
    if (!target || target.disabled) return;
    (target.matches("button") ? target : root).focus({ preventScroll: true });
    const action = actionOf(target, event);
    send(target.closest("[data-beside]") ? { beside: action } : action);
  });

  root.addEventListener("keydown", (event) => {
    const tokens = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!tokens || event.target.matches("input, select") || event.altKey || event.metaKey) return;
    send({ tokens });
    event.preventDefault();
    event.stopPropagation();
  });

  root.addEventListener("mousemove", (event) => {
    const target = event.target.closest("[data-tip], [data-grid]");
    tip.textContent = !target ? "" : (target.dataset.tip ?? describe(cellAt(target, event)));
    const box = root.getBoundingClientRect();
    const left = Math.min(event.clientX - box.left + 12, box.width - tip.offsetWidth);
    tip.style.left = `${Math.max(left, 0)}px`;
    tip.style.top = `${Math.max(event.clientY - box.top - tip.offsetHeight - 10, 0)}px`;
  });
  root.addEventListener("mouseleave", () => (tip.textContent = ""));
}
