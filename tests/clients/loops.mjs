// A tool loop through each provider of the Vercel AI SDK, with default settings. It is run as loops.py is.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, model, ...names] = process.argv.slice(2);
const server = { baseURL: `${url}/v1`, apiKey: process.env.OUTRIDER_API_KEY };

const models = {
  "vercel-responses": createOpenAI(server)(model),
  "vercel-chat": createOpenAI(server).chat(model),
  "vercel-compatible": createOpenAICompatible({ name: "outrider", ...server })(model),
  "vercel-anthropic": createAnthropic(server)(model),
};

const tools = {
  find_city: tool({
    description: "Gives the city that a person lives in.",
    inputSchema: z.object({ person: z.string() }),
    execute: ({ person }) => (person === "Ada" ? "Tromsø" : "unknown"),
  }),
  temperature: tool({
    description: "Gives the temperature in a city.",
    inputSchema: z.object({ city: z.string() }),
    execute: ({ city }) => (city === "Tromsø" ? "19 degrees" : "unknown"),
  }),
};

const prompt = "Find the city that Ada lives in, and then its temperature.";
for (const name of names) {
  for (const stream of [false, true]) {
    const result = await (stream ? streamText : generateText)({ model: models[name], prompt, tools, stopWhen: stepCountIs(6) });
    console.log(JSON.stringify({ stream, answer: await result.text }));
  }
}
