// A run, a submitted job and a stream, on the stock NATS client: `npm install`, then `node embed.mjs`.

import { randomUUID } from "node:crypto";
import { connect, headers } from "@nats-io/transport-node";

const MODEL = "all-minilm-l6-v2";
const timeout = 60_000;

const encode = (texts) => JSON.stringify({ texts });

function decode(reply) {
  const body = reply.json();
  if (body.error) throw new Error(`${body.error.code}: ${body.error.message}`);
  return body;
}

function header(name, value) {
  const all = headers();
  all.set(name, value);
  return all;
}

function show(label, result) {
  const { vector } = result.output.items[0];
  console.log(`${label}: ${vector.length} dimensions, first ${vector[0].toFixed(4)}`);
}

const client = await connect({
  servers: process.env.NATS_URL ?? "nats://127.0.0.1:4222",
  token: process.env.NATS_TOKEN,
});

show("run", decode(await client.request(`ortyard.run.${MODEL}`, encode(["hello"]), { timeout })));

// With an id of your own, it is safe to submit again after a timeout.
const withId = { timeout, headers: header("Ortyard-Id", randomUUID()) };
const receipt = decode(await client.request(`ortyard.submit.${MODEL}`, encode(["goodbye"]), withId));
show("submit", decode(await client.request(`ortyard.job.wait.${receipt.id}`, "", { timeout })));

// Chunks are numbered replies. The reply without a number is the result.
const texts = Array.from({ length: 80 }, (_, number) => `text ${number}`);
const streamed = { strategy: "timer", maxWait: timeout, headers: header("Ortyard-Stream", "true") };
let result;
for await (const reply of await client.requestMany(`ortyard.run.${MODEL}`, encode(texts), streamed)) {
  if (!reply.headers?.has("Ortyard-Seq")) {
    result = decode(reply);
    break;
  }
  const chunk = decode(reply);
  console.log(`chunk: ${chunk.items.length} vectors from ${chunk.offset}`);
}
if (!result) throw new Error("the stream timed out");
console.log(`stream: ${result.output.items.length} vectors`);

await client.close();
