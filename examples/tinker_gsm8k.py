"""Train on GSM8K through the Tinker SDK. Only the data and the reward come from asyncrl.

asyncrl serve --model Qwen/Qwen2.5-0.5B-Instruct     # prints two variables; export them
python examples/tinker_gsm8k.py
"""

import argparse
import os

import numpy as np
import tinker

from asyncrl import load_rows
from asyncrl.envs import gsm8k

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a file with the columns question and answer (default: GSM8K)")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--groups-per-step", type=int, default=32)
parser.add_argument("--max-new-tokens", type=int, default=256)
flags = parser.parse_args()
rows = load_rows(flags.data) if flags.data else gsm8k.load()
url = os.environ["TINKER_BASE_URL"]  # without it, the SDK would call Tinker's own service


def datum(prompt: list[int], sample: tinker.SampledSequence, advantage: float) -> tinker.Datum:
    tokens, unsampled = prompt + sample.tokens, [0.0] * (len(prompt) - 1)
    inputs = {
        "target_tokens": tokens[1:],
        "logprobs": unsampled + sample.logprobs,
        "advantages": unsampled + [advantage] * len(sample.tokens),
    }
    return tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs)


with tinker.ServiceClient(base_url=url) as service:
    [served] = tinker.RestClient(base_url=url).get_server_capabilities().result().supported_models
    trainer = service.create_lora_training_client(served.model_name, rank=16).result()
    tokenizer, parameters = trainer.get_tokenizer(), tinker.SamplingParams(max_tokens=flags.max_new_tokens)

    for step in range(flags.steps):
        sampler = trainer.save_weights_and_get_sampling_client().result()
        batch = [rows[(step * flags.groups_per_step + n) % len(rows)] for n in range(flags.groups_per_step)]
        chats = [[{"role": "user", "content": row["question"]}] for row in batch]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        groups = [sampler.sample(tinker.ModelInput.from_ints(prompt), 8, parameters) for prompt in prompts]

        data, samples, rewards = [], [], []
        for row, prompt, group in zip(batch, prompts, groups, strict=True):
            samples += (drawn := group.result().sequences)
            texts = tokenizer.batch_decode([each.tokens for each in drawn], skip_special_tokens=True)
            rewards += (scores := [gsm8k.score(text, row["answer"]) for text in texts])
            data += [datum(prompt, s, r - float(np.mean(scores))) for s, r in zip(drawn, scores, strict=True)]

        passed = trainer.forward_backward(data, "importance_sampling")
        trainer.optim_step(tinker.AdamParams(learning_rate=2e-4)).result()
        pairs = zip(passed.result().loss_fn_outputs, samples, strict=True)
        gaps = np.concatenate([out["logprobs"].to_numpy()[-len(s.tokens) :] - s.logprobs for out, s in pairs])
        print(f"step {step + 1} | reward {np.mean(rewards):.3f} | gap {np.abs(gaps).mean():.4f}", flush=True)

    print(trainer.save_state("final").result().path)
