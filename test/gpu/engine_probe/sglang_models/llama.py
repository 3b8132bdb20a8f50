from sglang.srt.models import llama

from engine_probe import answer


class LlamaForCausalLM(llama.LlamaForCausalLM):
    """SGLang's own model. An update of its weights is the one request that reaches it."""

    def load_weights(self, *args, **kwargs):
        loaded = super().load_weights(*args, **kwargs)
        answer(self)
        return loaded


EntryClass = LlamaForCausalLM
