"""On-policy distillation: a teacher scores the student's own tokens, and the student moves towards it.

python examples/distillation.py [STUDENT] [TEACHER] [STEPS]    # the two must share a tokenizer
"""

import sys

from msgspec.structs import replace

from asyncrl import Loss, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map, Model
from asyncrl.envs.arithmetic import word_problems
from asyncrl.pipelines import Pipeline

student = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
teacher = Model(sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-360M-Instruct")
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 12


async def teach(group):
    """Adds the teacher's logprob of each token."""
    scored = []
    for trajectory in group.trajectories:
        sequences = [
            s.with_extras(teacher=await teacher.score(s.tokens, s.images)) for s in trajectory.sequences
        ]
        scored.append(replace(trajectory, sequences=tuple(sequences)))
    return replace(group, trajectories=tuple(scored))


def reverse_kl(logprobs, batch):
    """A token's advantage is the teacher's logprob minus the student's."""
    kl = logprobs.detach() - batch.extras["teacher"]
    ratio = (logprobs - batch.sampler_logprobs).clamp(max=1).exp()  # the sample may be a few versions old
    return ratio * kl, {"kl": kl}


graph = Pipeline()
generator = graph.add(Generator(student, SingleTurn()))  # no reward, so group_size can be 1
graph.add(teacher)  # it has no edges; on one GPU, it shares that with the student
teaching = graph.add(Map(teach, concurrency=64))
buffer = graph.add(Buffer(word_problems(1000), 16, group_size=1, sampling=Sampling(max_new_tokens=16)))
learner = graph.add(Learner(student, lr=2e-5, loss=Loss(reverse_kl, needs=()), checkpoint_every=0))
graph.chain(buffer.leases, generator, teaching, buffer, learner, graph.add(Broadcaster()), generator.weights)
metrics = graph.run(steps=steps).metrics
print("KL to the teacher:", *(f"{line['loss/kl']:.2f}" for line in metrics))
