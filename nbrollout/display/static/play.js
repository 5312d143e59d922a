// The browser's half of `play`: see playing/widget.py, and playing/controls.py for `controls`.

const PAGE = `
  <div class="nbr-play-top">
    <div class="nbr-play-stage" data-part="stage" role="group" aria-label="The game">
      <div class="nbr-play-picture" data-part="picture"><img alt="The env's picture" decoding="sync" draggable="false"></div>
      <pre class="nbr-play-text" data-part="text"></pre>
    </div>
    <div class="nbr-play-side">
      <div class="nbr-card">
        <div class="nbr-label">Return</div>
        <div class="nbr-figure" data-part="score"></div>
        <div class="nbr-play-line"><span class="nbr-dim">Step</span><span data-part="steps"></span></div>
        <div class="nbr-play-line"><span class="nbr-dim">Last reward</span><span data-part="reward"></span></div>
      </div>
      <div class="nbr-card">
        <div class="nbr-play-line nbr-label"><span>Finished games</span><span data-part="finished"></span></div>
        <div data-part="latest"></div>
      </div>
    </div>
  </div>
  <div class="nbr-row nbr-play-bar">
    <span class="nbr-play-banner" role="status"><b data-part="banner"></b> <span data-part="hint"></span></span>
    <select data-part="speed" aria-label="Speed">
      <option value="1">Full speed</option><option value="0.5">Half speed</option><option value="0.25">Quarter speed</option>
    </select>
    <button type="button" data-part="pause"></button>
    <button type="button" data-part="again">New game</button>
  </div>
  <div class="nbr-row nbr-play-pads" data-part="pads" role="group" aria-label="Moves"></div>
  <form class="nbr-play-fields" data-part="fields" novalidate></form>
  <div class="nbr-note" data-part="note"></div>
  <details><summary class="nbr-dim">Observation and info</summary><div class="nbr-text" data-part="details"></div></details>`;
const KEY_CAPS = { ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→" };
const MOST_WAITING_TAPS = 3;
const MOST_DISABLED_PADS = 40;
const STALE_CLICK_MS = 1000;
const SLOW_MOVE_MS = 400;
const REST_MS = 400;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// A screen reader repeats a status that is set again, and the browser lays the page out again.
function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

// Steps the game in real time. Only one move is on its way at a time, so a slow kernel slows the game down, and no
// backlog builds up.
class Clock {
  isRunning = false;
  speed = 1;
  // What each key or pointer holds, in the order in which they were pressed.
  held = new Map();
  // Each press gets a step of its own, even if it is let go before that step is due.
  #taps = [];
  #isTicking = false;
  #wake;
  #restTimer;

  constructor(controls, send, onChange) {
    Object.assign(this, { controls, send, onChange });
  }

  press(source, holds) {
    this.held.set(source, holds);
    if (this.#taps.length < MOST_WAITING_TAPS) this.#taps.push(holds);
    if (this.controls.idle === null) this.#wake?.();
    this.start();
  }

  release(source) {
    if (this.held.delete(source)) {
      this.#tick();
      this.onChange();
    }
  }

  start() {
    this.isRunning = true;
    this.#tick();
    this.onChange();
  }

  stop() {
    this.isRunning = false;
    this.held.clear();
    this.#taps = [];
    this.#wake?.();
    this.onChange();
  }

  async #tick() {
    if (this.#isTicking) return;
    this.#isTicking = true;
    let due = performance.now();
    while (this.isRunning && (this.#taps.length || this.held.size || this.controls.idle !== null)) {
      clearTimeout(this.#restTimer);
      const tap = this.#taps.shift() ?? [];
      const others = [...this.held.values()].flat().filter((each) => !tap.includes(each));
      due = Math.min(due, performance.now()) + 1000 / (this.controls.fps * this.speed);
      const refusal = await this.send("hold", [...others, ...tap]);
      this.#restTimer = setTimeout(() => this.#isTicking || this.send("rest"), REST_MS + due - performance.now());
      if (refusal !== "" && !this.#taps.length) break;
      due = Math.max(due, performance.now());
      if (this.controls.idle === null && this.#taps.length) continue;
      await new Promise((resolve) => {
        this.#wake = resolve;
        setTimeout(resolve, due - performance.now());
      });
    }
    this.#isTicking = false;
  }
}

// Adds a field's row to the form, and returns how to read its value and how to mask its choices.
function addField(form, field) {
  const row = add(form, "div", { className: "nbr-row", role: "group", ariaLabel: field.label });
  add(row, "span", { className: "nbr-play-name", textContent: field.label });
  if (field.kind === "text") {
    const box = add(row, "input", { type: "text", ariaLabel: field.label });
    return { read: () => box.value };
  }
  if (field.kind === "slider") {
    const { low: min, high: max, step, value, label } = field;
    const slider = add(row, "input", { type: "range", min, max, step, value, ariaLabel: label });
    const box = add(row, "input", { type: "number", step, value: slider.value, ariaLabel: `${label}, as a number` });
    slider.oninput = () => Object.assign(box, { value: slider.value });
    box.oninput = () => Object.assign(slider, { value: box.value });
    return { read: () => Number(box.value || slider.value) };
  }
  let chosen;
  const buttons = [];
  function choose(index) {
    chosen = index;
    for (const [at, button] of buttons.entries()) button.setAttribute("aria-pressed", at === index);
  }
  for (let index = 0; index <= field.high - field.low; index++) {
    buttons.push(add(row, "button", { type: "button", textContent: field.low + index, onclick: () => choose(index) }));
  }
  choose(field.value - field.low);
  function mask(bits) {
    for (const [at, button] of buttons.entries()) button.disabled = bits[at] === "0";
    if (bits[chosen] === "0" && bits.includes("1")) choose(bits.indexOf("1"));
  }
  return { read: () => field.low + chosen, mask };
}

function addPad(parent, pad) {
  const button = add(parent, "button", { type: "button" });
  for (const chord of pad.chords) {
    const caps = chord.map(
      (key) => KEY_CAPS[key] ?? (key.length === 1 ? key.toUpperCase() : key.replace(/^(Key|Digit)/, "")),
    );
    add(button, "kbd", { textContent: caps.join(" + ") });
  }
  add(button, "span", { textContent: pad.label });
  if (pad.number) add(button, "small", { className: "nbr-dim", textContent: pad.number, ariaHidden: "true" });
  return button;
}

export function mount({ root, model, send }) {
  const controls = model.get("controls");
  const hasKeys = controls.keys.length > 0;
  root.classList.add("nbr-play");
  root.innerHTML = PAGE;
  const parts = Object.fromEntries([...root.querySelectorAll("[data-part]")].map((each) => [each.dataset.part, each]));
  const clock = new Clock(controls, send, drawControls);
  const pads = controls.pads.map((pad) => addPad(parts.pads, pad));
  const fields = controls.fields.map((field) => addField(parts.fields, field));
  const submit = add(add(parts.fields, "div", { className: "nbr-row" }), "button", { textContent: "Move" });
  let state;
  let refusal = "";
  let clicks = Promise.resolve();

  // Quick clicks wait their turn. Those that a busy kernel has held up are dropped, as they were made blind.
  function click(name, payload) {
    const clickedAt = performance.now();
    clicks = clicks.then(async () => {
      if (performance.now() - clickedAt > STALE_CLICK_MS) return;
      const timer = setTimeout(() => setText(parts.banner, "Waiting…"), SLOW_MOVE_MS);
      refusal = await send(name, payload);
      clearTimeout(timer);
      drawControls();
    });
  }

  function hasFocus() {
    return root.contains(root.getRootNode().activeElement);
  }

  function focusStage() {
    parts.stage.focus({ preventScroll: true });
  }

  function banner() {
    if (state.outcome) return [state.outcome, hasKeys && hasFocus() ? "Press Enter for a new game." : ""];
    if (!hasKeys) {
      if (!pads.length && !fields.length)
        return ["", "These actions have no controls. Pass keys=, or call step(action)."];
      const how = parts.pads.parentNode === parts.picture ? "Click on the board." : "";
      return [
        "Your move",
        refusal || (fields.length ? "Set the action and press Move. Holding Enter repeats it." : how),
      ];
    }
    if (clock.isRunning)
      return ["Playing", controls.idle === null ? "The game waits for a key." : `With no key: ${controls.idle}.`];
    return [
      state.steps ? "Paused" : "Ready",
      hasFocus() ? "Press one of the keys below." : "Click the game to use the keys.",
    ];
  }

  function drawControls() {
    const [words, hint] = banner();
    setText(parts.banner, words);
    setText(parts.hint, hint);
    setText(parts.pause, clock.isRunning ? "Pause" : "Play");
    root.dataset.outcome = state.outcome;
    parts.again.classList.toggle("nbr-primary", Boolean(state.outcome));
    const held = [...clock.held.values()].flat();
    for (const [index, pad] of hasKeys ? controls.pads.entries() : []) {
      const isHeld = [pad.holds, ...pad.chords].some((chord) => chord.every((each) => held.includes(each)));
      pads[index].classList.toggle("nbr-primary", isHeld);
    }
  }

  function drawMask() {
    const isOver = Boolean(state.outcome);
    const focused = root.getRootNode().activeElement;
    for (const [index, pad] of pads.entries()) {
      const isIllegal = controls.arePadsMasked && state.mask?.[index] === "0";
      pad.disabled = isOver || isIllegal;
      pad.hidden = isIllegal && pads.length > MOST_DISABLED_PADS;
    }
    let offset = 0;
    for (const [index, { low, high }] of state.mask ? controls.fields.entries() : []) {
      const end = offset + high - low + 1;
      fields[index].mask?.(state.mask.slice(offset, end));
      offset = end;
    }
    submit.disabled = isOver;
    parts.pause.disabled = isOver;
    // A disabled button loses the focus, and the keyboard would be thrown out of the game.
    if (root.contains(focused) && focused.disabled) {
      const next = isOver ? parts.again : pads.find((pad) => !pad.disabled);
      (hasKeys ? parts.stage : next)?.focus({ preventScroll: true });
    }
  }

  function drawScene({ picture, size, text, details, note }) {
    parts.picture.hidden = !picture;
    parts.text.hidden = Boolean(picture);
    if (picture) {
      parts.picture.firstChild.src = picture;
      parts.picture.style.setProperty("--nbr-play-shape", size[1] / size[0]);
      // Only a small frame gets sharp pixels. A large one that is shrunk with them loses its thin lines.
      parts.picture.classList.toggle("nbr-play-pixels", Math.max(...size) < 300);
    } else {
      parts.text.innerHTML = text;
    }
    const isOnBoard = Boolean(picture && controls.board && !hasKeys);
    if (isOnBoard !== (parts.pads.parentNode === parts.picture)) {
      if (isOnBoard) parts.picture.append(parts.pads);
      else parts.fields.before(parts.pads);
    }
    setText(parts.details, details);
    setText(parts.note, note);
    parts.note.hidden = !note;
  }

  function drawFinished() {
    setText(parts.finished, state.finished);
    parts.latest.replaceChildren();
    const rows = state.finished > 1 ? [...state.latest, ["", "Best", state.best]] : state.latest;
    for (const [count, how, score] of rows) {
      const row = add(parts.latest, "div", { className: count ? "nbr-play-line" : "nbr-play-line nbr-play-best" });
      add(row, "span", { className: "nbr-dim", textContent: count ? `${count} · ${how}` : how });
      add(row, "span", { textContent: score });
    }
  }

  function draw(next) {
    const hasFinishedOne = next.finished !== state?.finished;
    state = next;
    refusal = "";
    drawScene(state.scene);
    setText(parts.score, state.score);
    setText(parts.steps, state.steps.toLocaleString("en"));
    setText(parts.reward, state.reward || "–");
    if (hasFinishedOne) drawFinished();
    drawMask();
    if (state.outcome) clock.stop();
    drawControls();
  }

  async function newGame() {
    clock.stop();
    if (hasKeys) focusStage();
    await send("new");
    if (!hasKeys && root.getRootNode().activeElement === parts.again) {
      (pads.find((pad) => !pad.disabled) ?? parts.fields.querySelector("input, button:enabled"))?.focus({
        preventScroll: true,
      });
    }
  }

  function onKeyDown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const names = [event.code, event.key, event.key.toLowerCase()];
    const key = names.find((name) => controls.keys.includes(name));
    const isOnStage = event.target === parts.stage;
    if (!isOnStage && (event.key === "Enter" || event.key === " " || event.target === parts.speed)) return;
    const asksForNewGame = event.key === "Enter" && state.outcome;
    if (key === undefined && !asksForNewGame && event.key !== "Escape") return;
    event.preventDefault();
    event.stopPropagation();
    if (event.repeat) return;
    if (asksForNewGame) newGame();
    else if (event.key === "Escape") clock.stop();
    else if (!state.outcome) clock.press(event.code, [key]);
  }

  function onHidden() {
    if (document.hidden) clock.stop();
  }

  parts.again.onclick = newGame;
  // This button gets the focus as a game ends, and an Enter that is still held would start the next at once.
  parts.again.onkeydown = (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  };
  parts.fields.hidden = !fields.length;
  parts.pads.hidden = !pads.length;
  parts.pads.style.setProperty("--nbr-play-rows", controls.board?.[0]);
  parts.speed.hidden = !hasKeys;
  parts.pause.hidden = !hasKeys || controls.idle === null;
  submit.className = "nbr-primary";
  parts.fields.onsubmit = (event) => {
    event.preventDefault();
    click(
      "fields",
      fields.map((field) => field.read()),
    );
  };
  for (const [index, pad] of pads.entries()) {
    const { holds } = controls.pads[index];
    pad.onclick = (event) => {
      if (!hasKeys) click("hold", holds);
      else if (event.detail === 0) {
        // The keyboard has pressed the button. A pointer's press has acted already.
        clock.press("button", holds);
        clock.release("button");
      }
    };
    if (!hasKeys) continue;
    pad.onpointerdown = (event) => {
      if (pad.disabled || event.button !== 0) return;
      event.preventDefault();
      focusStage();
      pad.setPointerCapture(event.pointerId);
      clock.press(event.pointerId, holds);
    };
  }
  if (hasKeys) {
    parts.stage.tabIndex = 0;
    parts.speed.onchange = () => Object.assign(clock, { speed: Number(parts.speed.value) });
    // Safari gives a clicked button no focus, so the game would pause just before the click, which would restart it.
    parts.pause.onpointerdown = (event) => event.preventDefault();
    parts.pause.onclick = () => {
      focusStage();
      if (clock.isRunning) clock.stop();
      else clock.start();
    };
    root.addEventListener("keydown", onKeyDown);
    root.addEventListener("keyup", (event) => clock.release(event.code));
    root.addEventListener("lostpointercapture", (event) => clock.release(event.pointerId));
    root.addEventListener("focusin", drawControls);
    root.addEventListener("focusout", (event) => root.contains(event.relatedTarget) || clock.stop());
    document.addEventListener("visibilitychange", onHidden);
  }

  return {
    draw,
    dispose() {
      clock.stop();
      document.removeEventListener("visibilitychange", onHidden);
    },
  };
}
