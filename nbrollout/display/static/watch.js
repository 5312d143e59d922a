// The widget of `pool.watch`: a tile for each env, the policy's version, and the latest returns. See watch_widget.py.

const BUTTON_LABELS = { playing: "Pause", paused: "Go on", resting: "Go on", stopped: "Try again" };
// For each watch, how many views of it are on this page.
const viewCounts = new Map();

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Most of the text is the same in the next frame, and setting it again would undo the user's selection.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function addTile(parent) {
  const tile = add(parent, "figure", { className: "nbr-watch-tile" });
  tile.innerHTML = `
    <div class="nbr-watch-stage"><img alt="The env as it is now" hidden><pre class="nbr-dim">Starting…</pre></div>
    <figcaption>
      <span><span class="nbr-label">Return</span> <span class="nbr-figure">–</span></span>
      <span class="nbr-dim"></span>
    </figcaption>`;
  const picture = tile.querySelector("img");
  const text = tile.querySelector("pre");
  const score = tile.querySelector(".nbr-figure");
  const progress = tile.querySelector("figcaption > .nbr-dim");
  let shown = {};

  return (env) => {
    picture.hidden = !env.picture;
    text.hidden = Boolean(env.picture);
    text.className = "";
    if (env.picture && env.picture !== shown.picture) {
      picture.src = env.picture;
      tile.style.setProperty("--nbr-watch-shape", env.size[1] / env.size[0]);
      // Only a small frame gets sharp pixels. A large one that is shrunk with them loses its thin lines.
      picture.classList.toggle("nbr-watch-pixels", Math.max(...env.size) < 300);
    } else if (!env.picture && env.text !== shown.text) {
      // The worker has escaped the env's text, and added only its colours.
      text.innerHTML = env.text;
    }
    tile.classList.toggle("nbr-watch-ended", env.has_ended);
    setText(score, env.score);
    setText(progress, env.progress);
    shown = env;
  };
}

export function mount({ root, model, send }) {
  const count = model.get("env_count");
  root.innerHTML = `
    <div class="nbr-watch">
      <div class="nbr-watch-top">
        <div class="nbr-watch-tiles"></div>
        <div class="nbr-watch-side">
          <div class="nbr-card">
            <div class="nbr-label">Policy version</div>
            <div class="nbr-figure" data-part="version">–</div>
            <div class="nbr-dim" data-part="kind"></div>
          </div>
          <div class="nbr-card nbr-watch-finished">
            <div class="nbr-label">Finished episodes</div>
            <div role="table" aria-label="Finished episodes" data-part="finished"></div>
          </div>
        </div>
      </div>
      <div class="nbr-row" role="group" aria-label="Controls of the picture">
        <button type="button" data-part="play">Pause</button>
        <button type="button" data-part="new">New episode${count > 1 ? "s" : ""}</button>
        <button type="button" data-part="deterministic" aria-pressed="false"
          title="Always take the likeliest action, and don't explore">Likeliest action</button>
        <label>Speed <select data-part="speed"></select></label>
      </div>
      <div class="nbr-note" role="status" data-part="note" hidden></div>
    </div>`;
  const part = (name) => root.querySelector(`[data-part="${name}"]`);
  const frame = root.firstElementChild;
  const tiles = root.querySelector(".nbr-watch-tiles");
  const drawTiles = Array.from({ length: count }, () => addTile(tiles));
  const columns = count === 3 ? 3 : Math.ceil(Math.sqrt(count));
  frame.style.setProperty("--nbr-watch-columns", columns);
  frame.style.setProperty("--nbr-watch-rows", Math.ceil(count / columns));
  frame.classList.toggle("nbr-watch-many", count > 1);
  for (const speed of model.get("speeds")) add(part("speed"), "option", { value: speed, textContent: `${speed}×` });
  let shown = {};

  part("play").onclick = () => send(shown.mode === "playing" ? "pause" : "play");
  part("new").onclick = () => send("new");
  part("deterministic").onclick = () => send("deterministic", !shown.deterministic);
  part("speed").onchange = () => send("speed", Number(part("speed").value));

  function drawFinished(episodes) {
    const table = part("finished");
    table.replaceChildren();
    for (const cells of [["Episode", "Version", "Return"], ...episodes]) {
      const row = add(table, "div", { role: "row" });
      const role = row === table.firstChild ? "columnheader" : "cell";
      for (const textContent of cells) add(row, "span", { textContent, role });
    }
  }

  function draw(state) {
    for (const [index, env] of state.envs.entries()) drawTiles[index](env);
    if (String(state.finished) !== String(shown.finished)) drawFinished(state.finished);
    if (state.speed !== shown.speed) part("speed").value = state.speed;
    setText(part("version"), state.version || "–");
    setText(part("kind"), state.is_random ? "It acts at random." : "It rises with training.");
    setText(part("play"), BUTTON_LABELS[state.mode] ?? "Pause");
    part("play").classList.toggle("nbr-primary", state.mode !== "playing");
    part("deterministic").hidden = !state.is_head;
    part("deterministic").ariaPressed = state.deterministic;
    const resting = "Resting, since the pool has been idle for a while. It wakes when the pool works.";
    setText(part("note"), state.mode === "resting" ? resting : state.note);
    part("note").hidden = !part("note").textContent;
    frame.dataset.mode = state.mode;
    frame.classList.toggle("nbr-watch-empty", state.envs.length === 0);
    shown = state;
  }

  const { name } = model.get("_settings");
  if (viewCounts.get(name) === 0) send("return");
  viewCounts.set(name, (viewCounts.get(name) ?? 0) + 1);

  function dispose() {
    viewCounts.set(name, viewCounts.get(name) - 1);
    // The kernel may be gone by now, and then there is nobody to tell.
    if (viewCounts.get(name) === 0) send("leave").catch(() => {});
  }

  return { draw, dispose };
}
