"""Makes a random model of Qwen2.5's shape, whose tokens are words of up to four letters.

python benchmarks/random_qwen.py SIZE FOLDER
"""

import itertools
import subprocess
import sys
from pathlib import Path
from string import ascii_lowercase

VOCABULARY = 151936
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
_LARGE = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPES = {"tiny": _SMALL | _TINY, "1.5b": _SMALL, "7b": _SMALL | _LARGE}
WORDS = ["".join(each) for size in (1, 2, 3, 4) for each in itertools.product(ascii_lowercase, repeat=size)]
_MARKS = ["<pad>", "<end>", "<system>", "<user>", "<assistant>"]
# Like Qwen3's, it drops the reasoning of earlier turns.
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content.split('</think>')[-1] | trim }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def ensure(size: str, folder: Path | None = None) -> str:
    """Makes it in a subprocess, so that its GPU memory is freed."""
    folder = folder or Path(f"runs/random-{size}")
    if not folder.exists():
        subprocess.run([sys.executable, __file__, size, folder], check=True)
    return str(folder.resolve())


def _make(size: str, folder: str) -> None:
    import torch
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

    torch.manual_seed(0)
    config = Qwen2Config(**SHAPES[size], eos_token_id=_MARKS.index("<end>"))
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    first, space = [*_MARKS, *sorted(ByteLevel.alphabet())], "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    words = [space + word for word in WORDS[: config.vocab_size - len(first)]]
    tokenizer = Qwen2Tokenizer(
        vocab={token: number for number, token in enumerate(first + words)},
        merges=[(word[:-1], word[-1]) for word in words],
        eos_token="<end>",
        pad_token="<pad>",
        unk_token="<pad>",
        extra_special_tokens=_MARKS[2:],
        chat_template=_TEMPLATE,
    )
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    _make(*sys.argv[1:])
