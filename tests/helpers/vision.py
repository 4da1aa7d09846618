"""Tiny random vision-language models, with their families' real processors and chat templates."""

import base64
import io
import json
import re
from contextlib import asynccontextmanager

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.models.image_processor import ImageProcessor
from tests.helpers.canned import serving
from tests.helpers.families import DELTA_NET, FAMILIES, randomise
from tests.helpers.templates import TEMPLATES
from tests.helpers.tiny_models import COMMON, make_tokenizer, save_with_tokenizer

VISION_FAMILIES = ("qwen3_5", "qwen3_vl", "gemma3", "idefics3")  # the last is SmolVLM's

_NORMALISED = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7]}
_TOWER = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_QWEN = {
    "tokens": _QWEN_TOKENS,
    "more": ["<|im_end|>"],
    "ids": {f"{name}_id": token for name, token in _QWEN_TOKENS.items()},
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "images": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 16,
        "size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128},
    },
}
_MROPE = DELTA_NET["rope_parameters"] | {"partial_rotary_factor": 1.0, "mrope_section": [6, 5, 5]}
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_MODELS = {
    "qwen3_5": _QWEN | {"text": FAMILIES["qwen3_5"], "tower": _QWEN_TOWER, "template": "qwen3_5_nothink"},
    "qwen3_vl": _QWEN
    | {
        "text": {"rope_parameters": _MROPE, "num_hidden_layers": 3},
        "tower": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
        "template": "qwen3_vl",
    },
    "gemma3": {
        "text": FAMILIES["gemma3"],
        "tower": _TOWER | {"image_size": 48, "patch_size": 8, "vision_use_head": False},
        "config": {"mm_tokens_per_image": 9},
        "tokens": {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        "ids": {
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
        "template": "gemma3",
    },
    "idefics3": {
        "text": {"model_type": "llama"},
        "tower": _TOWER | {"image_size": 32, "patch_size": 8},
        "config": {"scale_factor": 2},
        "tokens": {"image_token": "<image>"},
        "more": ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
        "ids": {"image_token_id": "<image>"},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
        "template": "smolvlm",
    },
}


def save_vision_model(folder, family, **text_settings):
    about = _MODELS[family]
    tokenizer = make_tokenizer(
        TEMPLATES[about["template"]], [*about["tokens"].values(), *about.get("more", ())]
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # as Gemma's has
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in about["ids"].items()}
    text = COMMON | {"max_position_embeddings": 2048} | about["text"] | text_settings
    tied = text.setdefault("tie_word_embeddings", family == "gemma3")
    parts = {"text_config": text, "vision_config": about["tower"], "tie_word_embeddings": tied}
    config = AutoConfig.for_model(family, pad_token_id=2, **parts, **ids, **about.get("config", {}))
    torch.manual_seed(0)
    save_with_tokenizer(randomise(AutoModelForImageTextToText.from_config(config)), folder)
    tokenizer.save_pretrained(folder)
    if family == "gemma3":  # vLLM knows only the names that it was published with
        tensors = load_file(path := folder / "model.safetensors")
        old = {
            re.sub(r"(?<=vision_tower\.)(?!vision_model)", "vision_model.", n): t for n, t in tensors.items()
        }
        save_file(old, path, {"format": "pt"})
    _update(folder / "tokenizer_config.json", about["tokens"])
    _update(folder / "processor_config.json", about["processor"])
    _update(folder / "preprocessor_config.json", about["images"] | _NORMALISED | about["processor"])
    return str(folder)


def _update(path, values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def picture(seed, width=64, height=64):
    """Coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


@asynccontextmanager
async def seeing(folder, *texts):
    """As `serving`, with this model's processor and template."""
    async with serving() as engine:
        tokenizer = load_tokenizer(folder, {})
        end = tokenizer.convert_tokens_to_ids("<|im_end|>")
        engine.chat = Chat(tokenizer, {}, [end], ImageProcessor(folder, {}, {}))
        engine.turns, engine.vocab_size = [[*engine.chat.encode(text), end] for text in texts], len(tokenizer)
        yield engine


def shown(engine):
    """The pixels of each image in the episode, which must be one sequence."""
    [sequence] = engine.policy.trajectory().sequences
    assert engine.requests[-1].images == sequence.images
    return [each.pixels for each in sequence.images]


def pixels(engine, *images):
    return [engine.chat.images(each, "").pixels for each in images]


def user(*content):
    parts = [
        {"type": "text", "text": e} if isinstance(e, str) else {"type": "image", "image": e} for e in content
    ]
    return {"role": "user", "content": parts}
