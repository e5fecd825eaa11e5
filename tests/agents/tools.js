// Lists and calls every tool with the official MCP client, as two agents of one machine.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const called = new Set();
const clients = [];

// Gives a function that calls a tool as the agent, and returns the structured result.
async function connect(agent) {
  const client = new Client({ name: "tailpost-test", version: "0" });
  await client.connect(new StdioClientTransport({ command: "tailpost", args: ["mcp", "--agent", agent] }));
  clients.push(client);
  return async (name, input = {}) => {
    const { isError, structuredContent } = await client.callTool({ name, arguments: input });
    if (isError) throw new Error(`${name}: ${JSON.stringify(structuredContent)}`);
    called.add(name);
    return structuredContent;
  };
}

const [asker, worker] = [await connect("asker"), await connect("worker")];
const { tools } = await clients[0].listTools();
const pending = async (agent) => (await agent("inbox")).messages;

const directory = await asker("agents");
assert.equal(directory.you, "asker");
assert.match(JSON.stringify(directory.untrusted.agents), /worker/);

// The scenario left this one, from another machine.
const [greeting] = await pending(worker);
const read = await worker("read", { id: greeting.id });
assert.equal(read.verified.peer.host, "laptop");
assert.equal(read.untrusted.text, "hello from afar");
await assert.rejects(asker("read", { id: greeting.id }), /not.found/i);
await worker("reply", { id: greeting.id, text: "hello yourself" });
await worker("ack", { id: greeting.id });
assert.deepEqual(await pending(worker), []);

writeFileSync("notes.txt", "attached");
const { sent } = await asker("send", { to: "@worker", text: "see the file", files: ["notes.txt"] });
const { untrusted } = await worker("fetch", { id: sent[0].id });
assert.equal(readFileSync(untrusted.files[0].path, "utf8"), "attached");
await worker("ack", { id: sent[0].id });

const ask = async (text) => (await asker("request", { to: "@worker", text })).sent[0].id;
const state = async (id) => (await asker("request_status", { id })).verified.state;

const short = await ask("short work");
await worker("respond", { id: short, state: "running", text: "started" });
assert.equal(await state(short), "running");
await worker("respond", { id: short, state: "completed", text: "done" });
assert.equal(await state(short), "completed");

const long = await ask("long work");
assert.equal((await worker("claim")).id, long);
await worker("handoff", { id: long, state: "dispatching", owner: "builder" });
const { token } = await worker("handoff", { id: long, state: "dispatched", owner: "builder", thread: "t1" });
await worker("finish", { id: long, token, outcome: "completed", text: "built" });
assert.equal(await state(long), "completed");

assert.deepEqual([...called].sort(), tools.map(({ name }) => name).sort());
await Promise.all(clients.map((client) => client.close()));
console.log(`called all ${tools.length} tools`);
