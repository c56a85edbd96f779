"""OpenVINO GenAI, with its prefix cache."""

import argparse
import json

import openvino_genai as genai
from chat_server import Answer, Request, parse_options, serve


class Chat:
    def __init__(self, options: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = 4096  # a prompt in one pass
        self.options = options
        self.pipeline = genai.LLMPipeline(
            options.model,
            "CPU",
            scheduler_config=scheduler,
            prompt_lookup=bool(options.ngram),
            INFERENCE_NUM_THREADS=options.threads,
        )

    def answer(self, request: Request) -> Answer:
        result = self.pipeline.generate(genai.ChatHistory(request.messages), self.config(request))
        metrics = result.perf_metrics
        return Answer(
            result.texts[0],
            metrics.get_num_input_tokens(),
            metrics.get_num_generated_tokens(),
            metrics.get_generate_duration().mean - metrics.get_ttft().mean,
        )

    def config(self, request: Request) -> genai.GenerationConfig:
        config = self.pipeline.get_generation_config()
        config.max_new_tokens = request.max_tokens
        config.rng_seed = request.seed
        if request.temperature:
            config.do_sample = True
            config.temperature = request.temperature
        elif request.temperature == 0:
            config.do_sample = False
        if self.options.ngram:
            config.max_ngram_size = self.options.ngram
            config.num_assistant_tokens = self.options.draft
        if request.schema:
            schema = json.dumps(request.schema)
            config.structured_output_config = genai.StructuredOutputConfig(json_schema=schema)
        return config


if __name__ == "__main__":
    options = parse_options()
    serve(Chat(options).answer, options.socket)
