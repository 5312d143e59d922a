// Starts each episode player on the page that hasn't started yet. page.py writes the data that this reads.
// The markup and frames of text arrive escaped. All other texts go into the page as text nodes.
(() => {
  const SVG = "http://www.w3.org/2000/svg";
  const BELL_POINTS = 120;

  function element(tag, className, ...children) {
    const made = document.createElement(tag);
    made.className = className;
    made.append(...children);
    return made;
  }

  function svgElement(tag, attributes) {
    const made = document.createElementNS(SVG, tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  }

  // Gives the points of a Gaussian's density, with x from 0 to 1 over the axis, and the highest at y = 1.
  function density(mean, std, low, high, isSquashed) {
    const points = [];
    for (let n = 0; n <= BELL_POINTS; n++) {
      const deviation = 8 * (n / BELL_POINTS) - 4;
      const sample = mean + deviation * std;
      const squashed = Math.tanh(sample);
      const x = isSquashed ? (squashed + 1) / 2 : (sample - low) / (high - low || 1);
      // Tanh crowds the samples near a bound. The floor keeps that spike from flattening the rest of the curve.
      const slope = isSquashed ? Math.max(1 - squashed ** 2, 0.02) : 1;
      points.push([x, Math.exp(-(deviation ** 2) / 2) / slope]);
    }
    const highest = Math.max(...points.map(([, y]) => y));
    return points.map(([x, y]) => [x, y / highest]);
  }

  const ITEMS = {
    row(label, text, bar, mark) {
      const made = element("div", "nbr-step-row", element("span", "nbr-step-label", label));
      if (mark) {
        made.dataset.mark = mark;
        made.firstChild.append(element("span", "nbr-step-taken", "taken"));
      }
      if (bar) {
        made.classList.add("nbr-step-aligned");
        const fill = element("span", "");
        fill.style.left = `${Math.min(...bar)}%`;
        fill.style.width = `${Math.abs(bar[1] - bar[0])}%`;
        made.append(element("span", "nbr-step-bar", fill));
      }
      made.append(element("span", "nbr-step-value", text));
      return made;
    },
    heading: (text) => element("div", "nbr-step-small-print", text),
    block: (texts) => element("div", "nbr-step-block", ...texts.map((text) => element("pre", "", text))),
    picture(sources, earlier) {
      // A new image would be blank until it is decoded, and the card would flicker.
      const made = earlier?.className === "nbr-step-picture" ? earlier : element("div", "nbr-step-picture");
      sources.forEach((source, n) => {
        const image = made.children[n] ?? made.appendChild(element("img", ""));
        image.alt = "The observation";
        image.src = source;
      });
      return made;
    },
    bell(text, ends, figures, isSquashed) {
      const plot = svgElement("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" });
      if (figures) {
        const [mean, std, taken, low, high] = figures;
        const points = density(mean, std, low, high, isSquashed).map(([x, y]) => [100 * x, 100 - 94 * y]);
        const outline = [[points[0][0], 100], ...points, [points.at(-1)[0], 100]];
        const x = Math.max(0, Math.min(100, (100 * (taken - low)) / (high - low || 1)));
        plot.append(svgElement("polygon", { points: outline.join(" ") }));
        plot.append(svgElement("line", { x1: x, x2: x, y1: 0, y2: 100 }));
      }
      const labels = [ends[0], text, ends[1]].map((each) => element("span", "", each));
      return element("div", "nbr-step-bell", plot, element("div", "nbr-step-small-print", ...labels));
    },
  };

  function fill(body, items) {
    const earlier = [...body.children];
    body.replaceChildren(...items.map(([kind, ...content], n) => ITEMS[kind](...content, earlier[n])));
    // A card never shrinks again, so that what is below it keeps still while the episode plays.
    body.style.minHeight = `${body.offsetHeight}px`;
  }

  async function decoded(source) {
    const image = new Image();
    image.src = source;
    await image.decode();
    return image;
  }

  // Gives the function that shows a frame: a text, or a picture with its place over the background.
  function screenOf(root, background) {
    const canvas = root.querySelector("canvas");
    const text = root.querySelector(".nbr-step-screen pre");
    if (!canvas) {
      return (html) => {
        if (text) text.innerHTML = html;
      };
    }
    const loaded = decoded(background);
    let asked = 0;
    let drawn = 0;
    return async ([source, x, y]) => {
      const number = ++asked;
      const [first, change] = await Promise.all([loaded, decoded(source)]);
      if (number < drawn) return; // A later frame was decoded sooner.
      drawn = number;
      canvas.width = first.width;
      canvas.height = first.height;
      canvas.getContext("2d").drawImage(first, 0, 0);
      canvas.getContext("2d").drawImage(change, x, y);
    };
  }

  class Player {
    constructor(root, data) {
      this.root = root;
      this.data = data;
      this.at = 0;
      this.timer = null;
      this.slider = this.control("slider");
      this.speed = this.control("speed");
      this.showFrame = screenOf(root, data.background);
      this.listen();
      this.chooseView(0);
    }

    control(name) {
      return this.root.querySelector(`[data-control="${name}"]`);
    }

    listen() {
      this.slider.oninput = () => this.seek(Number(this.slider.value));
      this.control("play").onclick = () => this.toggle();
      this.control("back").onclick = () => this.seek(this.at - 1);
      this.control("next").onclick = () => this.seek(this.at + 1);
      this.control("agent")?.addEventListener("change", (event) => this.chooseView(event.target.selectedIndex));
      this.root.addEventListener("keydown", (event) => this.onKey(event));
      for (const plot of this.root.querySelectorAll(".nbr-plot")) {
        plot.onpointerdown = (event) => {
          plot.setPointerCapture(event.pointerId);
          this.seekTo(plot, event);
        };
        plot.onpointermove = (event) => plot.hasPointerCapture(event.pointerId) && this.seekTo(plot, event);
      }
    }

    onKey(event) {
      const { target, key } = event;
      const isNative = target.matches("select") || (key === " " && target.matches("button"));
      if (isNative || event.ctrlKey || event.metaKey || event.altKey) return;
      const jump = event.shiftKey ? 10 : 1;
      const action = {
        " ": () => this.toggle(),
        ArrowLeft: () => this.seek(this.at - jump),
        ArrowRight: () => this.seek(this.at + jump),
        ArrowUp: () => this.changeSpeed(1),
        ArrowDown: () => this.changeSpeed(-1),
        Home: () => this.seek(0),
        End: () => this.seek(Infinity),
        Escape: () => this.root.closest(".jp-Cell")?.focus(), // This gives the keys back to Jupyter.
      }[key];
      if (!action) return;
      event.preventDefault();
      event.stopPropagation();
      action();
    }

    changeSpeed(change) {
      this.speed.selectedIndex = Math.max(0, Math.min(this.speed.length - 1, this.speed.selectedIndex + change));
    }

    chooseView(index) {
      this.view = index;
      for (const part of this.root.querySelectorAll("[data-view]")) part.hidden = Number(part.dataset.view) !== index;
      this.show(this.at);
    }

    seekTo(plot, event) {
      const box = plot.getBoundingClientRect();
      const step = ((event.clientX - box.left) / box.width) * this.data.steps.at(-1);
      this.seek(Math.round(step / this.data.stride));
    }

    seek(at) {
      this.pause();
      this.show(Math.max(0, Math.min(this.data.steps.length - 1, at)));
    }

    show(at) {
      const { steps, shown } = this.data;
      const [frame, views] = shown[at];
      this.at = at;
      this.slider.value = at;
      this.slider.setAttribute("aria-valuetext", `step ${steps[at]}`);
      this.control("step").textContent = steps[at].toLocaleString("en");
      this.root.style.setProperty("--nbr-cursor", steps[at] / (steps.at(-1) || 1));
      this.showFrame(frame);
      const bodies = this.root.querySelectorAll(`[data-view="${this.view}"] .nbr-step-items`);
      for (const [n, body] of bodies.entries()) fill(body, views[this.view][n]);
    }

    pause() {
      cancelAnimationFrame(this.timer);
      this.timer = null;
      this.control("play").textContent = "Play";
    }

    toggle() {
      if (this.timer !== null) {
        this.pause();
        return;
      }
      const last = this.data.steps.length - 1;
      let position = this.at === last ? 0 : this.at;
      let before = null;
      const tick = (now) => {
        // A hidden tab gets no ticks, and the episode should wait for it.
        const seconds = Math.min(0.25, (now - (before ?? now)) / 1000);
        before = now;
        position += (seconds * this.data.fps * Number(this.speed.value)) / this.data.stride;
        const at = Math.min(last, Math.floor(position));
        if (at !== this.at) this.show(at);
        if (at === last || !this.root.isConnected) this.pause();
        else this.timer = requestAnimationFrame(tick);
      };
      this.control("play").textContent = "Pause";
      this.timer = requestAnimationFrame(tick);
    }
  }

  const page = document.currentScript?.getRootNode() ?? document;
  for (const source of page.querySelectorAll(".nbr-inspect > script[type='application/json']")) {
    const data = JSON.parse(source.textContent);
    const still = source.parentElement.firstElementChild;
    source.remove();
    still.innerHTML = data.html;
    new Player(still.querySelector(".nbr-player"), data);
  }
})();
