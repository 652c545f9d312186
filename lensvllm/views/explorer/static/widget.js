// The notebook's side of the explorer: it shows the kernel's panels and reports each click.

const PATIENCE_MS = 5000;
const STEPS = ["tokens", "pages", "requests", "matches"];

const nameOf = (control) => control.name || control.ariaLabel || control.localName;

// A panel is replaced whole. What the reader has typed, focused, opened or scrolled is put back.
function redraw(root, slot, markup) {
  const active = slot.contains(document.activeElement) ? document.activeElement : null;
  const typed = active?.matches("input") && active.value !== (active.sent ?? active.defaultValue);
  const before = slot.querySelector("[data-page]");
  const scrolled = before?.scrollTop;
  const followed = slot.querySelector(".lens-chosen");
  slot.isOpen = slot.querySelector("details") ? slot.querySelector("details[open]") : slot.isOpen;
  if (active) active.isReplaced = true;
  slot.innerHTML = markup;
  for (const details of slot.querySelectorAll("details")) details.open = Boolean(slot.isOpen);
  if (active) {
    const controls = [...slot.querySelectorAll("input, select, button:enabled, summary")];
    const same = controls.find((control) => nameOf(control) === nameOf(active));
    (same ?? root).focus({ preventScroll: true });
    if (same && typed) same.value = active.value;
    if (same?.matches("input")) same.setSelectionRange(same.value.length, same.value.length);
  }
  const list = slot.querySelector("[data-page]");
  if (list && list.dataset.page === before?.dataset.page) list.scrollTop = scrolled;
  const chosen = list?.querySelector(".lens-chosen");
  if (chosen && !chosen.isEqualNode(followed)) {
    const [own, box] = [chosen, list].map((element) => element.getBoundingClientRect());
    if (own.top < box.top || own.bottom > box.bottom) list.scrollTop += own.top - box.top - 80;
  }
}

function listenToControls(root, send, notice) {
  function submit(box) {
    box.sent = box.value;
    send({ typed: [box.name, box.name === "search" ? box.value : box.value.trim()] });
  }

  root.addEventListener("change", ({ target }) => {
    if (target.matches("select")) send(JSON.parse(target.value));
    else if (!target.isReplaced && target.value !== target.sent) submit(target);
  });

  root.addEventListener("keydown", (event) => {
    const { target, key } = event;
    const isNew = target.value !== (target.sent ?? target.defaultValue);
    const isOwn = target.name === "search" || !event.shiftKey;
    const isEnter = key === "Enter" && isOwn && !event.ctrlKey && !event.metaKey;
    // JupyterLab takes letters and arrows for its shortcuts, unless the focused element itself is
    // marked. Saving, running and leaving stay its own.
    const isLabs = event.ctrlKey || event.metaKey || (key === "Enter" && !isEnter);
    for (const element of [root, target])
      element.toggleAttribute("data-lm-suppress-shortcuts", !isLabs && key !== "Escape");
    if (!isEnter || event.isComposing || !target.matches("input")) return;
    if (isNew) submit(target);
    else if (target.name === "search") send({ matches: event.shiftKey ? -1 : 1 });
    event.preventDefault();
  });

  root.addEventListener("click", ({ target }) => {
    if (!target.dataset.copy) return;
    // It is shown too, since a page that is not on https has no clipboard.
    notice.textContent = target.dataset.copy;
    navigator.clipboard?.writeText(target.dataset.copy).catch(() => {});
  });
}

function render({ model, el }) {
  el.innerHTML = model.get("_frame");
  const root = el.querySelector(".lens");
  root.classList.add("lens-live");
  root.dataset.lmSuppressShortcuts = "true";
  const notice = root.querySelector(".lens-notice");
  const shown = new Map();
  // One message is on its way at a time. What is asked meanwhile goes together in the next.
  let waiting = [];
  let timer;

  function draw() {
    for (const [name, markup] of Object.entries(model.get("_parts"))) {
      if (shown.get(name) === markup || (name === "controls" && waiting.length)) continue;
      shown.set(name, markup);
      redraw(root, root.querySelector(`[data-panel="${name}"]`), markup);
    }
  }

  function flush() {
    root.classList.add("lens-waiting");
    timer = setTimeout(() => {
      notice.textContent = "Waiting for the kernel. If it has stopped, run this cell again.";
    }, PATIENCE_MS);
    model.send({ actions: waiting });
    waiting = [];
  }

  function answered({ error }) {
    clearTimeout(timer);
    root.classList.remove("lens-waiting");
    notice.textContent = error ?? "";
    if (waiting.length) return flush();
    if (error) shown.delete("controls");
    draw();
  }

  function send(action) {
    const last = waiting.at(-1) ?? {};
    const step = STEPS.find((name) => last[name] * action[name] > 0);
    if (step) last[step] += action[step];
    else waiting.push(action);
    if (!root.classList.contains("lens-waiting")) flush();
  }

  listen(root, send);
  listenToControls(root, send, notice);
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
