// After Back, Forward or a reload, a browser refills the controls without telling the script that draws from them.
// So it may refill only one hidden field, which lists their values, and those are entered again as a reader would.
const saved = root.querySelector(":scope > .kl-saved");
const controls = () => [...root.querySelectorAll(".kl-body :is(input, select, textarea, button[aria-pressed])")];
const isClicked = control => control.matches("button, [type=checkbox], [type=radio]");
const stateOf = control => isClicked(control) ? control.getAttribute("aria-pressed") ?? control.checked : control.value;

function save() {
  for (const control of controls()) control.setAttribute("autocomplete", "off");
  saved.value = JSON.stringify(controls().map(stateOf));
}

function enter(control, state) {
  if (!control || control.disabled || stateOf(control) === state) return;
  if (isClicked(control)) return control.click();
  if (control.options && ![...control.options].some(option => option.value === state)) return;
  control.value = state;
  for (const kind of ["input", "change"]) control.dispatchEvent(new Event(kind, {bubbles: true}));
}

function restore() {
  const states = JSON.parse(saved.value);
  // Twice, since one control may change the range or the options of another that stands before it.
  for (let round = 0; round < 2; round++) states.forEach((state, place) => enter(controls()[place], state));
  save();
}

saved.disabled = false;
save();
for (const kind of ["input", "change", "click", "keyup", "pointerup", "pointerleave"]) root.addEventListener(kind, save);
// A notebook adds its outputs to a page that has loaded already, and a listener would keep each of them in memory.
if (document.readyState !== "complete") window.addEventListener("pageshow", () => setTimeout(restore));
