// What this tab remembers across a reload. One proxy may serve several brokers, so each path has its own.

const kept = new Map(); // This stands in where the browser refuses to store a value.

const keyOf = (name) => `tensorbroker ${name} ${location.pathname}`;

export function remember(name, value) {
  kept.set(name, value);
  attempt(() => sessionStorage.setItem(keyOf(name), JSON.stringify(value)));
}

export const recall = (name) => kept.get(name) ?? attempt(() => JSON.parse(sessionStorage.getItem(keyOf(name))));

function attempt(access) {
  try {
    return access();
  } catch {
    return null;
  }
}
