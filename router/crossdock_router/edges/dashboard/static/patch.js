// Changes only what differs, so that a refresh leaves the reader's selection alone.

const keyOf = (node) => node?.dataset?.key;

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    // The content security policy forbids a style as an attribute.
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
}

export function patch(parent, nodes) {
  const wanted = new Set(nodes.map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.children].filter(keyOf)) {
    if (wanted.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  nodes.forEach((fresh, place) => {
    const there = parent.childNodes[place] ?? null;
    const alike = there?.nodeName === fresh.nodeName && !keyOf(there);
    const old = keyOf(fresh) ? keyed.get(keyOf(fresh)) : alike && there;
    keyed.delete(keyOf(fresh));
    if (old !== there || !old) parent.insertBefore(old || fresh, there);
    if (old) update(old, fresh);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}
