"""Teaches a vision-language model to count the shapes of one colour. A guess is right one time in five.

python examples/count_shapes.py --groups-per-step 32 --steps 60     # on a GPU; and any other flags
python examples/count_shapes.py                                     # on a laptop
"""

import io
import random
import re
import sys

from PIL import Image, ImageDraw

from asyncrl import Evaluation, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline, parse_flags

COLOURS = ("red", "green", "blue")
CELLS = [(x, y) for x in range(0, 256, 64) for y in range(0, 256, 64)]


def draw(seed):
    """Returns a row. Its image is a PNG's bytes; a path or a PIL image would do too."""
    rng = random.Random(seed)
    counts = {colour: rng.randrange(1, 6) for colour in rng.sample(COLOURS, 2)}
    pen, cells = ImageDraw.Draw(image := Image.new("RGB", (256, 256), "white")), rng.sample(CELLS, 10)
    for colour, count in counts.items():
        for x, y in (cells.pop() for _ in range(count)):
            x, y = x + rng.randrange(4, 20), y + rng.randrange(4, 20)
            rng.choice([pen.ellipse, pen.rectangle])((x, y, x + 40, y + 40), colour)
    image.save(file := io.BytesIO(), "PNG")
    asked = rng.choice(list(counts))
    return {
        "image": file.getvalue(),
        "prompt": f"How many {asked} shapes are there?",
        "answer": counts[asked],
    }


def correct(completion, row):
    return float(re.findall(r"\d+", completion) == [str(row["answer"])])


defaults = (
    "--model HuggingFaceTB/SmolVLM-256M-Instruct --max-new-tokens 12 --groups-per-step 4 --steps 20".split()
)
# Whole images of 64 tokens, where the default cuts each into 17 tiles.
tiles = ["--image-options", '{"do_image_splitting": false, "size": {"longest_edge": 512}}']
flags = parse_flags([*defaults, *tiles, "--lr", "1e-5", *sys.argv[1:]])
rows = [draw(seed) for seed in range(flags.steps * flags.groups_per_step)]
held_out = Evaluation(
    [draw(f"held out {n}") for n in range(16 * flags.groups_per_step)], **flags.settings(Evaluation)
)

graph = Pipeline()
generator = graph.add(Generator(flags.model, SingleTurn(correct), **flags.settings(Generator)))
buffer = graph.add(Buffer(rows, evaluations=[held_out], **flags.settings(Buffer)))
learner = graph.add(Learner(flags.model, **flags.settings(Learner)))
graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
flags.run(graph)
