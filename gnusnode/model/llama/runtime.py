from gnusnode.model.llama.context import LlamaContext

Runtime = LlamaContext
