// The part of the address after # holds what the user chose, so that a view can be bookmarked.

import { dropEmpty } from "./api.js";

export const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const formatAddress = (values) => `#${new URLSearchParams(dropEmpty(values))}`;

/** Returns the current address with `changes`. An empty value removes its key. */
export const buildLink = (changes) => formatAddress({ ...readAddress(), ...changes });

export function changeAddress(changes) {
  history.replaceState(null, "", buildLink(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}
