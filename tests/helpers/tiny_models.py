"""Small random models, with weights large enough that context changes their logits."""

import json
import shutil

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

GPU = bool(shutil.which("nvidia-smi"))
BOS, EOS, OTHER_EOS = 1, 2, 3
ANSWER_TAGS = ("<answer>", "</answer>")  # special tokens of the saved models
VOCABULARY = 320  # wider than the tokenizer's, as Qwen's is
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def make_tokenizer(template=TEMPLATE, more_special=()):
    """Bytes, and "he", "llo" and "hello". It adds BOS, as its template does too, and pads with EOS."""
    merges = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo"), (">", ".")]
    special = ["<unk>", "<s>", "</s>", "<end>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens([*special, *more_special])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "attention_dropout": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}


def save_model(folder, architecture, *, dtype=torch.float32, **overrides):
    config = COMMON | {"tie_word_embeddings": architecture != "qwen2"}
    if architecture == "qwen2":  # vLLM derives its head size
        config["hidden_size"] = 128
    config |= {
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        "gemma3_text": {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    }.get(architecture, {})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **config | overrides))
    return save_with_tokenizer(model.to(dtype), folder)


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    make_tokenizer(more_special=ANSWER_TAGS).save_pretrained(folder)
    # Settings that must not reach the sampler, and a second end token that must.
    generation = {"eos_token_id": [EOS, OTHER_EOS], "repetition_penalty": 1.5, "top_k": 2, "temperature": 0.3}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return str(folder)


def load(folder):
    """The plain model: unsharded, unpacked, with transformers' own attention."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def plain_logprobs(model, tokens, temperature=1.0):
    """Of each token after the first."""
    tokens = torch.tensor(np.asarray(tokens), dtype=torch.long)
    logits = model(input_ids=tokens[None]).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
