// The browser's half of LiveWidget: see live_widget.py. It is joined to a widget's own script, so it has one name.

export function liveWidget(mount) {
  const ACK_DELAY_MS = 40;
  const NUDGE_MS = 15;
  const STILL_ICON_MS = 200;
  let busyIcon;
  let iconTimer;

  // Each request makes the kernel busy for a moment, and JupyterLab then loads another icon for the browser's tab. In a
  // game that flickers, and takes about a third of the time. So just after a request, it doesn't find its busy icon.
  function keepTabIconStill() {
    busyIcon ??= document.querySelector("link.busy.favicon");
    if (!busyIcon || busyIcon.rel === "icon") return; // This isn't JupyterLab, or a cell is running.
    busyIcon.classList.remove("busy");
    clearTimeout(iconTimer);
    iconTimer = setTimeout(() => busyIcon.classList.add("busy"), STILL_ICON_MS);
  }

  function element(parent, className) {
    const made = parent.appendChild(document.createElement("div"));
    made.className = className;
    return made;
  }

  function render({ model, el }) {
    const { name, patience, heartbeat } = model.get("_settings");
    el.style.width = "100%";
    // JupyterLab would take keys such as the arrows for its own shortcuts.
    el.dataset.lmSuppressShortcuts = "true";
    // Notebook 7 honours that attribute only on the focused element itself. Otherwise "x" would cut the cell.
    el.addEventListener("focusin", (event) => event.target.setAttribute("data-lm-suppress-shortcuts", "true"));
    el.appendChild(document.createElement("style")).textContent = `.nbr-still-${name} {display: none}`;
    const root = element(el, "nbr nbr-widget");
    const head = element(root, "nbr-head");
    const title = element(head, "nbr-title");
    const corner = element(head, "nbr-status");
    const body = element(root, "nbr-fades");
    const problem = element(root, "nbr-note nbr-error nbr-text");
    const unanswered = element(root, "nbr-note nbr-warning");
    problem.setAttribute("role", "alert");
    unanswered.setAttribute("role", "status");
    unanswered.textContent = "The kernel hasn't answered. It is busy with a cell, or it has stopped.";
    unanswered.hidden = true;

    // Every view of a widget gets the answers to all of them, so a request's id says whose it is.
    const viewId = Math.random().toString(36).slice(2);
    const waiting = new Map();
    let requests = 0;
    let frame = { serial: -1 };
    let shownStatus = null;
    let isAsking = false;
    let askedAt = performance.now();
    let answeredAt = 0;
    let askTimer;
    let ageTimer;

    function setAged(isAged) {
      root.classList.toggle("nbr-unheard", isAged);
    }

    function ageUnlessHeard() {
      ageTimer ??= setTimeout(() => setAged(true), 1000 * patience);
    }

    function post(message) {
      try {
        model.send(message);
      } catch {
        // The kernel is gone, which the lack of an answer will show.
      }
    }

    function request(name, payload) {
      const id = `${viewId}-${requests++}`;
      askedAt = performance.now();
      ageUnlessHeard();
      return new Promise((resolve) => {
        waiting.set(id, resolve);
        post({ id, name, payload, seen: frame.serial });
      });
    }

    async function send(name, payload = null) {
      const timer = setTimeout(() => {
        unanswered.hidden = false;
      }, 1000 * patience);
      // Jupyter's server holds the answer back until TCP has acknowledged the "busy" before it, and the browser's system
      // puts that off for 40 ms unless it has something to send. So if the answer is late, an empty message follows.
      // That costs the kernel and the page some time, so it goes early only if requests come one upon another.
      const isHurried = performance.now() - answeredAt < ACK_DELAY_MS;
      const nudge = setTimeout(post, isHurried ? NUDGE_MS : ACK_DELAY_MS + 5, {});
      keepTabIconStill();
      const result = await request(name, payload);
      answeredAt = performance.now();
      clearTimeout(nudge);
      clearTimeout(timer);
      unanswered.hidden = true;
      return result;
    }

    // An older kernel queues all questions until its cell ends, so one is repeated only when it may have been lost.
    async function ask() {
      const mayBeLost = performance.now() - askedAt > 2000 * heartbeat;
      if ((isAsking && !mayBeLost) || document.hidden) return;
      isAsking = true;
      await request(null, null);
      isAsking = false;
    }

    function hear(message, wasPushed) {
      clearTimeout(ageTimer);
      clearTimeout(askTimer);
      ageTimer = undefined;
      setAged(false);
      if (message.status !== shownStatus) {
        shownStatus = message.status;
        corner.innerHTML = shownStatus;
      }
      if (message.frame && message.frame.serial > frame.serial) {
        frame = message.frame;
        title.textContent = frame.title;
        problem.textContent = frame.error;
        problem.hidden = !frame.error;
        view.draw(frame.state);
      }
      if (frame.pace === null) return;
      ageUnlessHeard();
      // While frames come by themselves, a rare question is enough to tell the kernel that somebody is looking.
      const pause = wasPushed ? 2 * frame.pace + 0.2 : frame.pace;
      const overdue = performance.now() - askedAt > 1000 * heartbeat;
      askTimer = setTimeout(ask, overdue ? 0 : 1000 * Math.min(pause, patience / 2));
    }

    function onPush() {
      hear(model.get("_pushed"), true);
    }

    function onMessage(message) {
      hear(message, message.pushes);
      waiting.get(message.id)?.(message.result);
      waiting.delete(message.id);
    }

    function onVisibility() {
      if (frame.pace !== null) ask();
    }

    const view = mount({ root: body, model, send });
    model.on("change:_pushed", onPush);
    model.on("msg:custom", onMessage);
    // JupyterLab sends this when the kernel restarts or dies.
    model.on("comm_live_update", ask);
    document.addEventListener("visibilitychange", onVisibility);
    onPush();

    return () => {
      clearTimeout(ageTimer);
      clearTimeout(askTimer);
      model.off("change:_pushed", onPush);
      model.off("msg:custom", onMessage);
      model.off("comm_live_update", ask);
      document.removeEventListener("visibilitychange", onVisibility);
      view.dispose?.();
    };
  }

  return { render };
}
