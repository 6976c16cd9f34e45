// Keeps what the reader is pointing at, or has focused, from moving while the figures change.

/** Gives the focus back to the button that had it, wherever `redraw` has put it, or else to what is nearest to it. */
export function keepingFocus(chooser, redraw) {
  const focused = document.activeElement?.closest("button[data-action]");
  const [action, value, section] = [focused?.dataset.action, focused?.value, focused?.closest("section")];
  redraw();
  if (!focused) return;
  const same = [...section.querySelectorAll(`[data-action="${action}"]`)].find((button) => button.value === value);
  if (same) return same.focus({ preventScroll: true });
  (action === "namespace" && chooser.offsetParent ? chooser : section).focus();
}

/** While it is `held`, an element scrolls in place of growing, so nothing below it moves. */
export function holdHeight(element, held) {
  if (held === element.classList.contains("held")) return;
  element.style.height = held ? `${element.getBoundingClientRect().height}px` : "";
  element.classList.toggle("held", held);
}

/** A list in which, while it is held, nothing moves or leaves, and newcomers join at the end. */
export class SteadyList {
  #shown = [];

  update(wanted, held) {
    this.#shown = held ? [...new Set([...this.#shown, ...wanted])] : wanted;
    return this.#shown;
  }
}
