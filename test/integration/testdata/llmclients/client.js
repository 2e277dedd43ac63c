// Makes one SDK call for each line of JSON on standard input, and prints one line of JSON
// with its result. The clients have their default retry settings.
import { createInterface } from "node:readline";
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const messages = [{ role: "user", content: "Hello" }];

async function callChat(options, model, isStreamed) {
  const { completions } = new OpenAI(options).chat;
  const request = { model, messages, max_completion_tokens: 1000 };
  const { choices, usage } = await (isStreamed
    ? completions.stream({ ...request, stream_options: { include_usage: true } }).finalChatCompletion()
    : completions.create(request));
  return { text: choices[0].message.content, outputTokens: usage.completion_tokens };
}

async function callResponses(options, model, isStreamed) {
  const { responses } = new OpenAI(options);
  const request = { model, input: messages, max_output_tokens: 1000 };
  const { output, usage } = await (isStreamed ? responses.stream(request).finalResponse() : responses.create(request));
  return { text: output[0].content[0].text, outputTokens: usage.output_tokens };
}

async function callMessages(options, model, isStreamed) {
  const client = new Anthropic(options);
  const request = { model, messages, max_tokens: 1000 };
  const { content, usage } = await (isStreamed ? client.messages.stream(request).finalMessage() : client.messages.create(request));
  return { text: content[0].text, outputTokens: usage.output_tokens };
}

const apis = { chat: [callChat, "/v1"], responses: [callResponses, "/v1"], messages: [callMessages, ""] };

for await (const line of createInterface({ input: process.stdin })) {
  const { api, origin, apiKey, model, isStreamed } = JSON.parse(line);
  const [callAPI, basePath] = apis[api];
  let attemptCount = 0;
  const fetchAndCount = (...args) => {
    attemptCount++;
    return fetch(...args);
  };
  const result = await callAPI({ apiKey, baseURL: origin + basePath, fetch: fetchAndCount }, model, isStreamed).catch((error) => ({
    error: error.status ? error.constructor.name : error.stack,
  }));
  console.log(JSON.stringify({ ...result, attemptCount }));
}
