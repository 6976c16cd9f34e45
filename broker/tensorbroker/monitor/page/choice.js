// What the reader has chosen. The address holds it, so that Back, a reload and a copied link all show the same.

import { PAGE_SIZE, canSort } from "./clients.js";

const DEFAULTS = { namespace: null, list: "clients", page: 1, sort: "", search: "", minutes: 60 };
const LONGEST_SEARCH = 200;

/** What makes no sense in an address that was typed gives way to the default. */
export function readChoice() {
  const given = Object.fromEntries(new URLSearchParams(location.search));
  const list = given.list === "departed" ? given.list : DEFAULTS.list;
  return {
    namespace: given.namespace || DEFAULTS.namespace,
    list,
    page: /^[1-9]\d{0,5}$/.test(given.page) ? Number(given.page) : DEFAULTS.page,
    sort: canSort(list, given.sort) ? given.sort : DEFAULTS.sort,
    search: given.search?.slice(0, LONGEST_SEARCH) ?? DEFAULTS.search,
    minutes: given.minutes === "5" ? 5 : DEFAULTS.minutes,
  };
}

/** Back undoes the change, unless it is to `replace` the last one. */
export function changeChoice(change, { replace = false } = {}) {
  const chosen = Object.entries({ ...readChoice(), ...change }).filter(([key, value]) => value !== DEFAULTS[key]);
  const address = new URL(location);
  address.search = new URLSearchParams(chosen);
  if (address.href !== location.href) history[replace ? "replaceState" : "pushState"](null, "", address);
}

/** The parameters of `/stats` that give the chosen page of clients. */
export const queryOf = ({ namespace, page, sort, search }) => ({
  namespace,
  offset: PAGE_SIZE * (page - 1),
  limit: PAGE_SIZE,
  sort,
  search,
});
