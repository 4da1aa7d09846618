"""Exports of checkpoints that differ from what `save_pretrained` would write."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from asyncrl import Lora, RunError
from tests.helpers import parity
from tests.helpers.families import add_tensors, save_family
from tests.helpers.tiny_models import load
from tests.helpers.trainers import trainer_for


def with_the_tied_head_too(folder):
    add_tensors(
        folder, {"lm_head.weight": parity.stored_tensors(folder)["model.embed_tokens.weight"].clone()}
    )


def without_the_prefix(folder):
    stored = {
        name.removeprefix("model."): each.clone() for name, each in parity.stored_tensors(folder).items()
    }
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


def with_stacked_experts(folder):
    load(folder).save_pretrained(folder / "stacked", save_original_format=False)
    (folder / "stacked/model.safetensors").replace(folder / "model.safetensors")


def in_shards(folder):
    load(folder).save_pretrained(folder / "shards", max_shard_size="100KB")
    (folder / "model.safetensors").unlink()
    for path in folder.glob("shards/model*"):
        path.replace(folder / path.name)


def under_another_name(folder):
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "own.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))


def pickled(folder):
    torch.save(parity.stored_tensors(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("lora", [None, Lora(4, merge=True, experts=True)], ids=["full", "merged"])
@pytest.mark.parametrize(
    "change",
    [
        with_the_tied_head_too,
        without_the_prefix,
        with_stacked_experts,
        in_shards,
        under_another_name,
        pickled,
    ],
)
def test_the_export_has_the_sources_names_and_the_trained_values(tiny, tmp_path, change, lora):
    change(source := Path(shutil.copytree(tiny("qwen3_moe"), tmp_path / "source")))
    exports = []
    for folder in (str(source), tiny("qwen3_moe")):
        with trainer_for(folder, lora=lora) as trainer:
            parity.step(trainer, 1e-2)
            trainer.export(str(export := tmp_path / f"export-{len(exports)}"))
        exports.append(export)
    names = (parity.stored_tensors(source) or parity.stored_tensors(tiny("qwen3_moe"))).keys()
    assert parity.stored_tensors(exports[0]).keys() == names
    torch.testing.assert_close(*(parity.load_own(each).state_dict() for each in exports))


def test_a_merge_in_bf16_starts_from_the_sources_own_precision(tiny, tmp_path):
    with trainer_for(tiny(), dtype="bfloat16", lora=Lora(4, merge=True)) as trainer:
        trainer.export(str(tmp_path))
    parity.assert_same_tensors(tmp_path, tiny())


def test_a_processor_is_kept_and_a_source_that_has_lost_a_tensor_is_an_error(tmp_path):
    source = Path(save_family(tmp_path / "source", "qwen3_5"))
    (source / "preprocessor_config.json").write_text('{"size": 3}')
    with trainer_for(str(source)) as trainer:
        trainer.export(str(tmp_path / "whole"))
        assert (tmp_path / "whole/preprocessor_config.json").read_text() == '{"size": 3}'
        rest = {
            name: each.clone() for name, each in parity.stored_tensors(source).items() if "mtp" not in name
        }
        save_file(rest, source / "model.safetensors")
        with pytest.raises(RunError, match=r"would not be whole: .* no longer has mtp\.norm\.weight"):
            trainer.export(str(tmp_path / "broken"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "lora", [None, Lora(4), Lora(4, targets=("q_proj",), merge=True)], ids=["full", "lora", "merged"]
)
def test_a_16_bit_export_is_the_fp32_one_rounded(tiny, tmp_path, lora, dtype):
    for each in ("float32", dtype):
        with trainer_for(tiny(), lora=lora, export_dtype=each) as trainer:
            parity.step(trainer, 1e-2)
            trainer.export(str(tmp_path / each))
    exact = parity.stored_tensors(tmp_path / "float32")
    rounded = {name: each.to(getattr(torch, dtype)) for name, each in exact.items()}
    torch.testing.assert_close(parity.stored_tensors(tmp_path / dtype), rounded, atol=0, rtol=0)
    if not lora or lora.merge:
        assert AutoModelForCausalLM.from_pretrained(tmp_path / dtype).dtype == getattr(torch, dtype)


def test_a_16_bit_export_keeps_integers_and_what_a_16_bit_source_has_in_fp32(tiny, tmp_path):
    source = Path(shutil.copytree(tiny(dtype=torch.bfloat16), tmp_path / "source"))
    kept = {"mtp.bias": torch.tensor([1.0001]), "mtp.ids": torch.tensor([257], dtype=torch.int16)}
    add_tensors(source, kept)
    with trainer_for(str(source), export_dtype="bfloat16") as trainer:
        trainer.export(str(tmp_path / "export"))
    torch.testing.assert_close(
        parity.stored_tensors(tmp_path / "export"), parity.stored_tensors(source), atol=0, rtol=0
    )
