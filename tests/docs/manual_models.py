"""Stand-ins for the models that the examples name."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
MIXTURE = "Qwen/Qwen3-30B-A3B"


def save_models(folder):
    """Tiny ones, in folders with the real ones' names, which Transformers prefers to the hub. So none is downloaded."""
    letters = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<s>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    shape = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 512}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 4}
    heads = {"num_key_value_heads": 2, "head_dim": 64, "eos_token_id": None}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    for name, model in [
        (DECODER, transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, **heads))),
        (MIXTURE, transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**shape, **heads, **experts))),
        (ENCODER, transformers.BertModel(transformers.BertConfig(**shape))),
    ]:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
