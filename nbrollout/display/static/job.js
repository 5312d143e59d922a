// A background job: its buttons, its learning curve, and what it has printed. See job_widget.py.

export function mount({ root, send }) {
  root.innerHTML = `
    <div class="nbr-row" role="group" aria-label="The job's controls" style="padding-bottom: 10px">
      <button type="button" name="pause">Pause</button>
      <button type="button" name="resume">Resume</button>
      <button type="button" name="stop">Stop</button>
    </div>
    <div data-part="curve"></div>
    <div data-part="warnings" class="nbr-note nbr-warning nbr-text" tabindex="0" aria-label="Warnings"></div>
    <div data-part="printed" class="nbr-note nbr-text" tabindex="0" aria-label="Printed text"></div>`;
  const row = root.firstElementChild;
  const buttons = [...row.children];
  const part = (name) => root.querySelector(`[data-part="${name}"]`);
  let shownCurve = "";

  for (const button of buttons) button.addEventListener("click", () => send(button.name));

  function drawButtons(actions) {
    const focused = buttons.find((button) => button.matches(":focus"));
    for (const button of buttons) button.disabled = !actions.includes(button.name);
    row.hidden = actions.length === 0;
    // A disabled button loses the focus, so one key would no longer go back and forth between Pause and Resume.
    if (focused?.disabled) buttons.find((button) => !button.disabled)?.focus();
  }

  function drawText(box, text) {
    box.hidden = !text;
    if (box.textContent !== text) {
      const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
      box.textContent = text;
      if (wasAtEnd) box.scrollTop = box.scrollHeight;
    }
  }

  return {
    draw(state) {
      drawButtons(state.actions);
      if (state.curve !== shownCurve) {
        shownCurve = state.curve;
        part("curve").innerHTML = shownCurve;
      }
      drawText(part("warnings"), state.warnings);
      drawText(part("printed"), state.printed);
    },
  };
}
