// zod's common types. With no argument it prints their schemas. Given a file of answers by name, it
// prints the names of those that zod itself accepts.
import { readFileSync } from "node:fs";
import { z } from "zod";

const colour = z.enum(["red", "green", "blue"]);
const category = z.object({
  name: z.string(),
  get parent() {
    return category.nullable();
  },
});
const types = {
  string: z.string().min(3).max(20),
  regex: z.string().regex(/^[A-Z]{2}-\d+$/),
  number: z.number(),
  positive: z.number().positive(),
  range: z.number().min(-90).max(90),
  step: z.number().multipleOf(0.25),
  int: z.int(),
  email: z.email(),
  url: z.url(),
  uuid: z.uuid(),
  ulid: z.ulid(),
  e164: z.e164(),
  emoji: z.emoji(),
  ipv4: z.ipv4(),
  ipv6: z.ipv6(),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime({ offset: true }),
  duration: z.iso.duration(),
  template: z.templateLiteral([z.int(), z.enum(["px", "em"])]),
  nullable: colour.nullable(),
  union: z.union([z.literal("auto"), z.int().min(1)]),
  tagged: z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("circle"), radius: z.number() }),
    z.object({ kind: z.literal("label"), text: z.string().optional() }),
  ]),
  intersection: z.intersection(z.looseObject({ a: z.boolean() }), z.looseObject({ b: z.int() })),
  array: z.array(z.string()).nonempty(),
  tuple: z.tuple([z.string(), z.number()]),
  record: z.record(z.string(), z.number()),
  enum_record: z.record(colour, z.int()),
  partial_record: z.partialRecord(colour, z.boolean()),
  recursive: category,
};

const models = Object.entries(types).map(([name, type]) => [name, z.object({ value: type })]);
const answers = process.argv[2] && JSON.parse(readFileSync(process.argv[2], "utf8"));
const result = answers
  ? models.filter(([name, model]) => model.safeParse(answers[name]).success).map(([name]) => name)
  : Object.fromEntries(models.map(([name, model]) => [name, z.toJSONSchema(model)]));
console.log(JSON.stringify(result));
