// The report's explorer. With no kernel, it recolours the passages that the page carries.

function startReport(root, data) {
  const { layers, columns, slots } = data;
  const strengths = new Int8Array(bytesOf(data.strengths).buffer);
  const values = new Uint16Array(bytesOf(data.values.values).buffer);
  const ids = data.ids && new Uint16Array(bytesOf(data.ids).buffer);
  const spans = [...root.querySelectorAll("[data-position]")];
  const passages = [...root.querySelectorAll(".lens-passage")];
  const area = root.querySelector("[data-grid]");
  const marker = root.querySelector(".lens-marker");
  const path = document.createElementNS(area.namespaceURI, "g");
  area.before(path);
  const number = (element, name) => Number(element.getAttribute(name));
  const x = (place) => number(area, "x") + ((place + 0.5) * number(area, "width")) / columns.length;
  const y = (row) => number(area, "y") + ((row + 0.5) * number(area, "height")) / layers.length;
  const start = (row, token) => (row * spans.length + token) * slots;
  const valueAt = (at) => data.values.low + values[at] * data.values.step;

  function colour(layer, column) {
    const [row, place] = [layers.indexOf(layer), columns.indexOf(column)];
    marker.setAttribute("x", x(place) - number(marker, "width") / 2);
    marker.setAttribute("y", y(row) - number(marker, "height") / 2);
    const name = cellName(gridOf(area), layer, column);
    root.querySelector('[data-panel="text"] b').textContent = `${name} in the text`;
    const totals = new Map(passages.map((passage) => [passage, { sum: 0, hits: 0, size: 0 }]));
    spans.forEach((span, token) => {
      const first = start(row, token);
      const slot = ids ? ids.subarray(first, first + slots).indexOf(column) : place;
      const strength = slot < 0 ? 0 : strengths[first + slot] / 127;
      const channels = (strength > 0 ? data.warm : data.cool).join();
      const opacity = Math.abs(strength) * data.opacity;
      span.style.backgroundColor = strength ? `rgba(${channels},${opacity})` : "";
      let reading = slot < 0 ? "does not visit" : "visits";
      if (!ids) reading = strength > 0 ? "above the median" : "at or below the median";
      else if (slot >= 0 && data.weighted) reading = `weight ${valueAt(first + slot).toFixed(3)}`;
      span.dataset.tip = span.dataset.tip.replace(/[^·]*$/, ` ${reading}`);
      const total = totals.get(span.closest(".lens-passage"));
      total.sum += strength;
      total.hits += slot >= 0;
      total.size += 1;
    });
    const rank = ({ sum, size }) => sum / (size + 8);
    const list = root.querySelector(".lens-passages");
    for (const [passage, total] of [...totals].sort((a, b) => rank(b[1]) - rank(a[1]))) {
      list.append(passage);
      const share = passage.querySelector(".lens-end");
      const percent = Math.round((100 * total.hits) / total.size);
      if (share) share.textContent = `${percent}% of ${total.size} token${total.size > 1 ? "s" : ""}`;
    }
    list.scrollTop = 0;
  }

  function follow([request, position]) {
    const span = root.querySelector(`[data-request="${request}"] [data-position="${position}"]`);
    root.querySelector(".lens-chosen")?.classList.remove("lens-chosen");
    span.classList.add("lens-chosen");
    path.replaceChildren();
    if (!ids) return;
    layers.forEach((_, row) => {
      const first = start(row, spans.indexOf(span));
      for (let at = first; at < first + slots; at++) {
        const dot = path.appendChild(document.createElementNS(area.namespaceURI, "circle"));
        dot.setAttribute("cx", x(ids[at]));
        dot.setAttribute("cy", y(row));
        dot.setAttribute("r", (Math.min((y(1) - y(0)) * 0.4, 4) * strengths[at]) / 127);
      }
    });
  }

  colour(...data.cell);
  listen(root, (change) => {
    if (change.tokens) {
      const shown = [...root.querySelectorAll("[data-position]")];
      const next = shown[shown.indexOf(root.querySelector(".lens-chosen")) + change.tokens];
      if (next) follow(tokenAt(next).token);
    } else if (change.token) follow(change.token);
    else if ("column" in change) colour(change.layer, change.column);
  });
}

const carried = document.getElementById("lens-data");
startReport(carried.previousElementSibling, JSON.parse(carried.text));
