// Whether the broker has restarted and lost its data. A tab can tell even when no client has outlived the restart.

import { recall, remember } from "./memory.js";

const SHOWN_SECONDS = 3600;

export function noteRun(started, { resources }) {
  const before = recall("run");
  const run = before?.started === started ? before : { started, heldBefore: before?.held };
  remember("run", { ...run, held: resources });
}

export const dismissRestart = () => remember("run", { ...recall("run"), dismissed: true });

export function hasLostData({ broker: { recovered, uptime }, diagnosis }) {
  if (diagnosis.some(({ code }) => code === "data_lost")) return false; // The broker says so itself.
  const { heldBefore, dismissed } = recall("run");
  return recovered === 0 && heldBefore > 0 && uptime < SHOWN_SECONDS && !dismissed;
}
