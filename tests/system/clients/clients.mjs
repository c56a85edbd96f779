// One task through OpenAI's JavaScript client: node clients.mjs API TASK MODEL TEXT
import OpenAI from "openai";
import { zodFunction, zodResponseFormat, zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const [api, task, model, input] = process.argv.slice(2);
const { chat, responses } = new OpenAI();
const messages = [{ role: "user", content: input }];
const Person = z.object({ name: z.string(), age: z.number().int() });
const weather = {
  name: "get_weather",
  description: "Get the weather in a city.",
  parameters: z.object({ city: z.enum(["Oslo", "Paris"]) }),
};
const cities = [];
const deltas = [];

function getWeather({ city }) {
  cities.push(city);
  return "It is snowing.";
}

const tasks = {
  chat: {
    chat: async () => (await chat.completions.create({ model, messages })).choices[0].message.content,
    async stream() {
      await chat.completions.stream({ model, messages }).on("content", (d) => deltas.push(d)).done();
      return deltas;
    },
    async tools() {
      const tools = [zodFunction({ ...weather, function: getWeather })];
      return [cities, await chat.completions.runTools({ model, messages, tools }).finalContent()];
    },
    async structured() {
      const response_format = zodResponseFormat(Person, "person");
      return (await chat.completions.parse({ model, messages, response_format })).choices[0].message.parsed;
    },
  },
  responses: {
    chat: async () => (await responses.create({ model, input })).output_text,
    async stream() {
      const events = responses.stream({ model, input });
      await events.on("response.output_text.delta", (event) => deltas.push(event.delta)).finalResponse();
      return deltas;
    },
    async tools() {
      const tools = [zodResponsesFunction(weather)];
      const { output } = await responses.parse({ model, input, tools });
      const results = output
        .filter((item) => item.type === "function_call")
        .map(({ call_id, parsed_arguments }) => (
          { type: "function_call_output", call_id, output: getWeather(parsed_arguments) }
        ));
      const reply = await responses.create({ model, tools, input: [...messages, ...output, ...results] });
      return [cities, reply.output_text];
    },
    async structured() {
      const text = { format: zodTextFormat(Person, "person") };
      return (await responses.parse({ model, input, text })).output_parsed;
    },
  },
};
console.log(JSON.stringify(await tasks[api][task]()));
