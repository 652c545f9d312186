// The notebook's side of the explorer: it shows the kernel's panels and reports each click.

const PATIENCE_MS = 5000;

function render({ model, el }) {
  el.innerHTML = model.get("_frame");
  const root = el.querySelector(".lens");
  root.classList.add("lens-live");
  // JupyterLab would take the arrow keys and the digits for its own shortcuts.
  root.dataset.lmSuppressShortcuts = "true";
  const notice = root.querySelector(".lens-notice");
  const shown = new Map();
  let timer;

  function draw() {
    for (const [name, markup] of Object.entries(model.get("_parts"))) {
      if (shown.get(name) === markup) continue;
      shown.set(name, markup);
      const slot = root.querySelector(`[data-panel="${name}"]`);
      const before = slot.querySelector("[data-page]");
      const scrolled = before?.scrollTop;
      slot.innerHTML = markup;
      const after = slot.querySelector("[data-page]");
      if (after && after.dataset.page === before?.dataset.page) after.scrollTop = scrolled;
    }
  }

  function answered({ error }) {
    clearTimeout(timer);
    root.classList.remove("lens-waiting");
    notice.textContent = error ?? "";
  }

  listen(root, (change) => {
    root.classList.add("lens-waiting");
    clearTimeout(timer);
    timer = setTimeout(() => {
      notice.textContent = "Waiting for the kernel. If it has stopped, run this cell again.";
    }, PATIENCE_MS);
    model.send(change);
  });
  model.on("change:_parts", draw);
  model.on("msg:custom", answered);
  draw();
  return () => {
    clearTimeout(timer);
    model.off("change:_parts", draw);
    model.off("msg:custom", answered);
  };
}

export default { render };
