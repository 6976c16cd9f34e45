// A tab can tell that the broker has restarted and lost its data, even when no client has outlived the restart.

import { duration } from "./format.js";
import { recall, remember } from "./memory.js";

const SHOWN_SECONDS = 3600;

export function noteRun(started, { resources }) {
  const before = recall("run");
  const run = before?.started === started ? before : { started, heldBefore: before?.held };
  remember("run", { ...run, held: resources });
}

export const dismissRestart = () => remember("run", { ...recall("run"), dismissed: true });

/** The finding `data_lost`, unless this run of the broker has reported it: then it is the broker's to end. */
export function unreportedLoss({ broker: { recovered, uptime, journal }, diagnosis }, { findings }) {
  const { started, heldBefore, dismissed } = recall("run");
  const reported = [...diagnosis, ...findings.filter(({ began }) => began >= started)];
  if (recovered !== 0 || !heldBefore || uptime >= SHOWN_SECONDS || dismissed) return null;
  if (reported.some(({ code }) => code === "data_lost")) return null;
  const advice = journal ? "Check that --data-dir is the same folder." : "To keep data, pass --data-dir.";
  const message = `The broker restarted ${duration(Math.ceil(uptime))} ago, and has lost whatever it held. ${advice}`;
  return { code: "data_lost", message };
}
