// A number field is read as the nearest value that it allows, and `.kl-adjusted` says so when that is not what was typed.
const whole = ({value, min, max, step}) => Math.max(+min, Math.min(+max, Math.floor(+value / (step || 1)) * (step || 1)));
const commas = number => number.toLocaleString("en-US");
const tell = text => { root.querySelector(".kl-adjusted").textContent = text; };

root.addEventListener("input", ({target}) => {
  if (target.type !== "number" || target.valueAsNumber === whole(target)) return tell("");
  const name = target.getAttribute("aria-label") ?? target.labels[0].textContent.trim();
  const kind = target.step > 1 ? `a multiple of ${target.step}` : "a whole number";
  tell(`"${name}" takes ${kind} from ${commas(+target.min)} to ${commas(+target.max)}, `
    + `so ${target.value || "an empty field"} is read as ${commas(whole(target))}.`);
});
root.addEventListener("change", ({target}) => { if (target.type === "number") target.value = whole(target); });
