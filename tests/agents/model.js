// A scripted model on loopback, which speaks OpenAI's Responses API and Anthropic's Messages API.
//
//   node model.js PORT LOG
//
// For each wake marker in a conversation it makes the calls in SCRIPT, one a request. It keeps no state: the
// ids of its earlier calls come back in the conversation. LOG gets a JSON line for each request, with the
// wake being handled, the call that answered it, and the whole body.
import { appendFileSync } from "node:fs";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";

const [port, log] = process.argv.slice(2);

// The answer repeats a word of the message, which the model can have only from `read`.
const answer = (conversation) => `saw ${conversation.match(/secret-\d+/g)?.at(-1)}`;

const SCRIPT = [
  (id) => ["request_status", { id }],
  (id) => ["read", { id }],
  (id) => ["respond", { id, state: "running", text: "started" }],
  (id, conversation) => ["respond", { id, state: "completed", text: answer(conversation) }],
];

function nextCall(conversation, tools) {
  for (const [, wake] of conversation.matchAll(/\[tailpost wake ([\w-]+)\]/g)) {
    for (const [step, make] of SCRIPT.entries()) {
      const id = `call_${wake}_${step}`;
      if (conversation.includes(id)) continue;
      const [tool, input] = make(wake, conversation);
      if (tools.has(tool)) return { wake, id, tool, input };
      // Claude Code may start a turn before its MCP servers connect, and then tells the model to search.
      const search = { wake, id: `search_${wake}`, tool: "ToolSearch", input: { query: "tailpost" } };
      return conversation.includes(search.id) ? { wake } : search;
    }
  }
}

let serial = 0;

// `tools` gives the tools that a request offers, by their short names, and `events` the stream that answers it.
const openai = {
  conversation: (body) => body.input,
  tools: (body) =>
    (body.tools ?? [])
      .filter(({ name }) => name?.includes("tailpost"))
      .flatMap(({ name: namespace, tools }) => tools.map(({ name }) => [name, { namespace, name }])),
  events(call, target) {
    const response = { id: `resp_${++serial}` };
    const item = target
      ? { type: "function_call", call_id: call.id, ...target, arguments: JSON.stringify(call.input) }
      : { type: "message", role: "assistant", content: [{ type: "output_text", text: "Done." }] };
    return [
      { type: "response.created", response },
      { type: "response.output_item.done", item },
      { type: "response.completed", response },
    ];
  },
};

const anthropic = {
  conversation: (body) => body.messages,
  tools: (body) =>
    (body.tools ?? []).map(({ name }) => [name.replace(/^mcp__.*tailpost__/, ""), { name }]),
  events(call, target) {
    const usage = { input_tokens: 1, output_tokens: 1 };
    const message = { id: `msg_${++serial}`, type: "message", role: "assistant", model: "mock", content: [], usage };
    const [content_block, delta, stop_reason] = target
      ? [
          { type: "tool_use", id: call.id, ...target, input: {} },
          { type: "input_json_delta", partial_json: JSON.stringify(call.input) },
          "tool_use",
        ]
      : [{ type: "text", text: "" }, { type: "text_delta", text: "Done." }, "end_turn"];
    return [
      { type: "message_start", message },
      { type: "content_block_start", index: 0, content_block },
      { type: "content_block_delta", index: 0, delta },
      { type: "content_block_stop", index: 0 },
      { type: "message_delta", delta: { stop_reason }, usage },
      { type: "message_stop" },
    ];
  },
};

const APIS = { "/v1/responses": openai, "/v1/messages": anthropic };

createServer(async (request, response) => {
  const api = request.method === "POST" && APIS[request.url.split("?")[0]];
  if (!api) return response.writeHead(404).end();
  // A program may be stopped in the middle of a request.
  const sent = await text(request).catch(() => null);
  if (!sent) return response.destroy();

  const body = JSON.parse(sent);
  const tools = new Map(api.tools(body));
  const call = nextCall(JSON.stringify(api.conversation(body)), tools);
  // Side requests, such as for a session's title, offer no tools.
  const target = tools.get(call?.tool);
  const entry = { wake: call?.wake, call: target && call.tool, body };
  appendFileSync(log, `${JSON.stringify(entry)}\n`);
  console.log(entry.wake ?? "no wake:", entry.call ?? "no call");

  response.writeHead(200, { "content-type": "text/event-stream" });
  for (const event of api.events(call, target)) {
    response.write(`event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`);
  }
  response.end();
}).listen(Number(port), "127.0.0.1");
