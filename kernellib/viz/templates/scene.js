// Draws `Scene.as_data()` into an element, as the macro in scene.html does without scripts.
function sceneElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function sceneBox([paint, left, top, width, height, extra]) {
  const cells = typeof extra === "number" ? `;--cells:${extra}` : "";
  const style = `left:${left}%;top:${top}%;width:${width}%;height:${height}%${cells}`;
  const label = typeof extra === "string" ? [sceneElement("span", {}, extra)] : [];
  return sceneElement("div", {class: `kl-paint-${paint}`, style}, ...label);
}

function drawScene(parent, {conclusion, plots, legend}) {
  const make = sceneElement;
  const drawPlot = ({caption, size: [width, height, margin], titles, boxes, rows, columns}) => [
    make("div", {}, caption),
    make("div", {class: "kl-plot", role: "img", "aria-label": conclusion, style: `width:${width + margin + 26}px`},
      ...titles[0] ? [make("div", {class: "kl-axis-title"}, `${titles[0]} ↓`)] : [],
      make("div", {class: "kl-row-ticks", style: `width:${margin}px`},
        ...rows.map(([position, text]) => make("span", {style: `top:${position}%`}, text))),
      make("div", {class: "kl-area", style: `height:${height}px`}, ...boxes.map(sceneBox)),
      make("div", {class: "kl-column-ticks"},
        ...columns.map(([position, text, classes]) => make("span", {class: classes, style: `left:${position}%`}, text))),
      make("div", {class: "kl-axis-title"}, `${titles[1]} →`)),
  ];
  const keys = legend.map(([paint, text]) => make("span", {class: "kl-key"}, make("i", {class: `kl-paint-${paint}`}), text));
  parent.replaceChildren(make("div", {class: "kl-scene"}, ...plots.flatMap(drawPlot), ...keys));
}
