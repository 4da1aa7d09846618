"""On-policy distillation: a teacher scores the student's own tokens, and the student moves towards it.

python examples/distillation.py [STUDENT] [TEACHER] [STEPS]    # the two must share a tokenizer
"""

import sys
from functools import partial

from msgspec.structs import replace

from asyncrl import Loss, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map
from asyncrl.envs.arithmetic import word_problems
from asyncrl.pipelines import Pipeline

student = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
teacher = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-360M-Instruct"
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 12


class Teacher:
    """Built inside its actor. With Map(..., gpus=1), that actor gets its own GPU."""

    def __init__(self, name):
        import torch
        from transformers import AutoModelForCausalLM

        device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).requires_grad_(False)

    def __call__(self, group):
        marked = [replace(t, sequences=tuple(map(self.mark, t.sequences))) for t in group.trajectories]
        return replace(group, trajectories=tuple(marked))

    def mark(self, sequence):
        import torch

        tokens = torch.tensor(sequence.tokens, dtype=torch.long, device=self.model.device)
        logprobs = self.model(tokens[None]).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[1:, None])
        return sequence.with_extras(teacher=[0, *logprobs[:, 0].tolist()])


def reverse_kl(logprobs, batch):
    """A token's advantage is the teacher's logprob minus the student's."""
    kl = logprobs.detach() - batch.extras["teacher"]
    ratio = (logprobs - batch.sampler_logprobs).clamp(max=1).exp()  # the sample may be a few versions old
    return ratio * kl, {"kl": kl}


graph = Pipeline()
generator = graph.add(Generator(student, SingleTurn()))  # no reward, so group_size can be 1
teaching = graph.add(Map(partial(Teacher, teacher), concurrency=1))
buffer = graph.add(Buffer(word_problems(1000), 16, group_size=1, sampling=Sampling(max_new_tokens=16)))
learner = graph.add(Learner(student, lr=2e-5, loss=Loss(reverse_kl, needs=()), checkpoint_every=0))
graph.chain(buffer.leases, generator, teaching, buffer, learner, graph.add(Broadcaster()), generator.weights)
metrics = graph.run(steps=steps).metrics
print("KL to the teacher:", *(f"{line['loss/kl']:.2f}" for line in metrics))
