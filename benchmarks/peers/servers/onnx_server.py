"""ONNX Runtime GenAI, with one generator that is rewound to the start that two prompts share."""

import argparse
import json
import math
import time

import onnxruntime_genai as genai
from chat_server import Answer, Request, parse_options, serve

LENGTH_STEP = 1024  # a generator's KV cache has a fixed length, and takes time to make
# With no choice of whitespace, the grammar forces whole keys, and they are read in one pass.
FIXED_SPACES = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}


class Chat:
    def __init__(self, options: argparse.Namespace) -> None:
        config = genai.Config(str(options.model))
        session = {"intra_op_num_threads": options.threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self.options = options
        self.model = genai.Model(config)
        self.tokenizer = genai.Tokenizer(self.model)
        self.generator = None
        self.made_for = None

    def answer(self, request: Request) -> Answer:
        messages = json.dumps(request.messages)
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        prompt = self.tokenizer.encode(text).tolist()
        end = len(prompt) + request.max_tokens
        generator = self.generator_for(request, math.ceil(end / LENGTH_STEP) * LENGTH_STEP)
        cached = generator.get_sequence(0).tolist() if generator.token_count() else []
        shared = shared_start(cached, prompt[:-1])
        if cached:
            generator.rewind_to(shared)
        generator.append_tokens(prompt[shared:])
        started = time.perf_counter()
        while not generator.is_done() and generator.token_count() < end:
            generator.generate_next_token()
        decode_ms = 1000 * (time.perf_counter() - started)
        tokens = generator.get_sequence(0)[len(prompt) :]
        count = len(tokens) + generator.is_done()  # the sequence lacks the token that ended it
        return Answer(self.tokenizer.decode(tokens), len(prompt), count, decode_ms)

    def generator_for(self, request: Request, length: int) -> genai.Generator:
        """The last one, unless the request needs other parameters."""
        search = {"max_length": length}
        if request.temperature:
            search |= {
                "do_sample": True,
                "temperature": request.temperature,
                "random_seed": request.seed,
            }
        elif request.temperature == 0:
            search["do_sample"] = False
        if self.made_for != (search, request.schema):
            parameters = genai.GeneratorParams(self.model)
            parameters.set_search_options(**search)
            if self.options.ngram:
                parameters.set_speculative_options(
                    ngram_size=self.options.ngram, max_draft_tokens=self.options.draft
                )
            if request.schema:
                schema = json.dumps(request.schema | {"x-guidance": FIXED_SPACES})
                parameters.set_guidance("json_schema", schema, enable_ff_tokens=True)
            self.generator = genai.Generator(self.model, parameters)
            self.made_for = search, request.schema
        return self.generator


def shared_start(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


if __name__ == "__main__":
    genai.disable_telemetry_events()
    options = parse_options()
    serve(Chat(options).answer, options.socket)
