// Describing elements, and patching the page to match. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap(); // each element's latest description

/**
 * Describes an element. `name` is a tag and its classes, as in "p.muted".
 * In `props`, `key` tells siblings apart, `on…` is a handler, `--…` is a CSS variable, and the rest are attributes.
 * A child is a description, a string, a node that is left as it is, a list of children, or nothing.
 */
export function h(name, props = {}, ...children) {
  return { name, props, children };
}

/** Touches only what differs, so that focus, selection and scroll stay where they are. */
export function render(parent, ...children) {
  const wanted = children.flat(Infinity).filter((child) => child || child === 0);
  const kept = new Set(wanted.filter((child) => child instanceof Node));
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (kept.has(node)) continue;
    const kind = node instanceof Text ? "" : drawn.has(node) ? kindOf(drawn.get(node)) : null;
    if (!spare.has(kind)) spare.set(kind, []);
    spare.get(kind).push(node);
  }
  const nodes = wanted.map((child) =>
    child instanceof Node ? child : (spare.get(kindOf(child))?.shift() ?? create(child, parent)),
  );
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    if (node !== wanted[index]) update(node, wanted[index]);
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

/** A new element, for a caller who will keep it. */
export function build(description) {
  const node = create(description, document.body);
  update(node, description);
  return node;
}

function kindOf(child) {
  return child.name ? `${child.name} ${child.props.key ?? ""}` : "";
}

function create(child, parent) {
  if (!child.name) return new Text();
  const [tag, ...classes] = child.name.split(".");
  const node =
    tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  return node;
}

function update(node, child) {
  if (!child.name) {
    if (node.data !== String(child)) node.data = child;
    return;
  }
  const before = drawn.get(node)?.props ?? {};
  for (const name of Object.keys({ ...before, ...child.props })) {
    if (name !== "key" && before[name] !== child.props[name]) set(node, name, child.props[name]);
  }
  drawn.set(node, child);
  render(node, child.children);
}

function set(node, name, value) {
  if (name.startsWith("on")) node[name] = value;
  else if (name.startsWith("--")) node.style.setProperty(name, value ?? "");
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value);
}
