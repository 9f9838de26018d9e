// Piscina as a contender. For each line read, it works for a slice and prints the count of jobs.

import assert from "node:assert";
import { createInterface } from "node:readline";
import { isMainThread } from "node:worker_threads";
import Piscina from "piscina";

export default (value) => value;

if (isMainThread) {
  const [workers, atOnce, length, seconds] = process.argv.slice(2).map(Number);
  const pool = new Piscina({ filename: import.meta.url, minThreads: workers, maxThreads: workers });
  const payload = length ? new Uint8Array(length) : 1;
  for await (const _ of createInterface({ input: process.stdin })) {
    let jobs = 0;
    for (const end = performance.now() + seconds * 1000; performance.now() < end; jobs += atOnce) {
      const outputs = await Promise.all(Array.from({ length: atOnce }, () => pool.run(payload)));
      assert(outputs.every((output) => (length ? Buffer.compare(output, payload) === 0 : output === payload)));
    }
    console.log(jobs);
  }
  await pool.destroy();
}
