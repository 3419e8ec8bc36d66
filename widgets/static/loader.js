// The module that anywidget loads for each widget. It loads the real one once for the whole page.

const { loaded, managers } = (globalThis[Symbol.for("opstep")] ??= { loaded: new Map(), managers: new WeakSet() });
/** How many views of this widget the page has. */
let views = 0;

async function load(script, styles) {
  const sheet = document.getElementById("opstep-styles") ?? document.head.appendChild(document.createElement("style"));
  Object.assign(sheet, { id: "opstep-styles", textContent: styles });
  const url = URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
  return import(url).finally(() => URL.revokeObjectURL(url));
}

/** marimo draws in a shadow root, which the page's styles do not enter. */
function styleShadow(el, styles) {
  if (el.getRootNode() instanceof ShadowRoot) el.appendChild(document.createElement("style")).textContent = styles;
}

/** The still picture in the output above stands in for the widget only where that is not drawn. */
function hideStill(id) {
  const sheet = document.head.appendChild(document.createElement("style"));
  sheet.textContent = `.opstep-still-${id}, .jp-OutputArea-child:has(.opstep-still-${id}) { display: none }`;
  return sheet;
}

async function render({ model, el }) {
  const { script, styles, digest } = model.get("_assets");
  if (!loaded.has(digest)) loaded.set(digest, load(script, styles));
  const remove = (await loaded.get(digest)).render({ model, el });
  styleShadow(el, styles);
  const hiding = hideStill(model.get("_still_id"));
  views += 1;
  model.send({ shown: true });
  return () => {
    remove();
    hiding.remove();
    views -= 1;
    if (!views) model.send({ shown: false });
  };
}

/**
 * After a reload, JupyterLab waits 2 s for an output's widget. If the page is busy just then, it shows "model not
 * found" although the widget has come. Such outputs are drawn again. Other front ends have no `context`.
 */
async function retryOutputs(manager) {
  const gaveUp = (element) => !element.children.length && element.textContent.includes("model not found");
  if (![...document.querySelectorAll(".jupyter-widgets")].some(gaveUp)) return;
  for (const { outputs } of manager.context?.model?.cells ?? []) {
    for (let i = 0; i < (outputs?.length ?? 0); i++) {
      const output = outputs.get(i);
      const id = output.data["application/vnd.jupyter.widget-view+json"]?.model_id;
      if (manager.has_model(id) && !Object.keys((await manager.get_model(id)).views).length) output.setData({});
    }
  }
}

function initialize({ model: { widget_manager: manager } }) {
  if (!manager || managers.has(manager)) return;
  managers.add(manager);
  for (const delay of [1000, 5000]) setTimeout(retryOutputs, delay, manager);
}

export default { initialize, render };
