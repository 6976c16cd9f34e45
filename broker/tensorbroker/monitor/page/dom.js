// Elements are made here and nowhere else, and text enters them only through `textContent`: a name is never markup.

// Some invisible characters belong to what they stand in: the tags of a flag, and a joiner in an emoji or beside a
// letter of a script that joins its letters, as Persian's does.
const FLAG = /\u{1f3f4}[\u{e0030}-\u{e007a}]{3,7}\u{e007f}/u.source;
const JOINS = /(?![\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}])[\p{L}\p{M}\p{Extended_Pictographic}\p{EMod}]/u.source;
const JOINER = `(?<=${JOINS})[\u200c\u200d]|[\u200c\u200d](?=${JOINS})`;
const INVISIBLE = new RegExp(`(${FLAG}|${JOINER})|[\\p{Cc}\\p{Cf}\\p{Zl}\\p{Zp}]`, "gu");
const ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

export const byId = (id) => document.getElementById(id);

/** `el("p.note", {title: "…"}, "text", child)`. The attributes are optional, and a false or null child is left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isShown(value)) element.setAttribute(name, printable(value));
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...nodes(children));
  return element;
}

/** Gives `parent` these children. It changes only what differs, so focus, selections and animations outlive a tick. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => (present[index] ? morph(present[index], node) : parent.append(node)));
  for (const node of present.slice(wanted.length)) node.remove();
}

function morph(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeName !== wanted.nodeName) {
    node.replaceWith(wanted);
  } else if (node instanceof Text) {
    node.textContent = wanted.textContent;
  } else {
    for (const name of node.getAttributeNames()) {
      if (!wanted.hasAttribute(name)) node.removeAttribute(name);
    }
    for (const { name, value } of wanted.attributes) node.setAttribute(name, value);
    patch(node, [...wanted.childNodes]);
  }
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter(isShown)
    .map((child) => (child instanceof Node ? child : text(child)));
}

function text(value) {
  const node = new Text();
  node.textContent = printable(value);
  return node;
}

function isShown(value) {
  return value !== false && value !== null && value !== undefined;
}

/** Spells out the characters that would be invisible, or would reorder their neighbours. */
function printable(value) {
  return String(value).replace(INVISIBLE, (character, belongs) => {
    if (belongs) return character;
    const code = character.codePointAt(0);
    return ESCAPES[character] ?? (code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`);
  });
}
