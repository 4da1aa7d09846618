"""Two ranks and several engines on the test cluster. On a GPU: NCCL, vLLM and SmolLM2-360M-Instruct."""

import os
import statistics
from functools import partial

import pytest

from asyncrl import Lora, Sampling, load_rows
from asyncrl.pipelines.cluster import nodes
from tests.helpers import transfer_faults
from tests.helpers.cluster import CARDS
from tests.helpers.elastic_run import Watched
from tests.helpers.gsm8k_files import gsm8k_folder
from tests.helpers.ray_runs import assert_parity, processes, real
from tests.helpers.runs import audit, pipeline, read
from tests.helpers.runs import rows as numbered_rows
from tests.helpers.tiny_models import GPU, load, plain_logprobs
from tests.helpers.transfer_faults import FREEZE, KILLS

MODEL = os.environ.get("ASYNCRL_TEST_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
GAP = 0.03 if GPU else 1e-4
ENGINE = {"engine": "vllm", "options": {"max_num_seqs": 64, "max_model_len": 512}} if GPU else {}


def prompts():
    """The limit on the gap in bf16 is for real questions. On nonsense, rounding alone gives 0.035."""
    if not GPU:
        return numbered_rows(200)
    return [{"prompt": row["question"]} for row in load_rows(gsm8k_folder() / "train.jsonl")[:200]]


def graph_of(tiny, rows, generator, learner, **buffer):
    batch = {"groups_per_step": 8, "group_size": 8, "sampling": Sampling(max_new_tokens=96)} if GPU else {}
    learner = {"ranks": 2, "warmup_steps": 0, "dtype": "auto" if GPU else "float32"} | learner
    model = MODEL if GPU else tiny()
    return pipeline(rows, model=model, generator=ENGINE | generator, learner=learner, **batch | buffer)


def report(metrics):
    """Tests assert no times."""
    for name in ("pause_seconds", "save_wait_seconds", "save_seconds", "seconds"):
        if values := [line[name] for line in metrics if line[name]]:
            print(f"{name}: median {statistics.median(values):.3f}, most {max(values):.3f}, of {values[:12]}")
    print("gaps at lag 0:", [round(gap, 4) for gap in gaps_at_lag_0(metrics)][:20])


def gaps_at_lag_0(metrics):
    return [line["logprob_gap_by_lag"]["0"] for line in metrics if "0" in line["logprob_gap_by_lag"]]


@pytest.mark.parametrize(
    "lora", [pytest.param(None, id="full"), pytest.param(Lora(merge=True), id="lora", marks=pytest.mark.slow)]
)
def test_two_engines_agree_with_two_ranks_and_then_with_one(tiny, cluster, tmp_path, lora):
    for _ in range(4):
        cluster.add_node()
    learner = {"lora": lora, "lr": 4e-4 if lora else 2e-5, "checkpoint_every": 4}
    graph = partial(graph_of, tiny, prompts(), {"replicas": 2}, max_staleness=0)
    report(graph(learner).run(steps=6, out=tmp_path, max_restarts=0).metrics)
    result = graph(learner | {"ranks": 1}).run(steps=8, out=tmp_path, max_restarts=0)
    audit(tmp_path)
    gaps = gaps_at_lag_0(read(tmp_path, "metrics"))
    before, after = (
        plain_logprobs(load(each), range(5, 99)) for each in (MODEL if GPU else tiny(), result.model)
    )
    print(f"resumed: {gaps[6:]}; the logprobs moved by {(moved := (before - after).abs().mean()):.3f}")
    assert len(gaps) == 8
    assert max(gaps) < GAP < moved
    assert {line["generator"] for line in read(tmp_path, "groups")} == {0, 1}


@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_engines_die_in_transfers_and_come_and_go_while_the_learner_goes_on(tiny, cluster, tmp_path):
    faults = [*KILLS, FREEZE]
    orders, run = tmp_path / "orders", Watched(tmp_path / "run")

    def replaced():
        return [warning for warning in run.warnings if "Replacing generator" in warning]

    def script():
        run.until_engines(2)
        ranks, remove_node = processes("LearnerActor"), cluster.add_node()
        for done in range(0, len(faults), 2):  # two at a time, so that one engine is always left
            run.until_engines(3)
            for moment in faults[done : done + 2]:
                (orders / moment).touch()
            run.until_engines(1)  # first, since a replacement may join before the second warning
            run.until(lambda: len(replaced()) == done + 2)  # noqa: B023
        run.until_engines(3)
        remove_node()
        run.until_engines(2)
        run.until(lambda: any("was lost" in warning for warning in run.warnings))
        assert len(ranks) == 2
        assert processes("LearnerActor") == ranks

    for _ in range(4):
        cluster.add_node()
    generator = {"replicas": 2, "max_replicas": 3}
    if GPU:
        generator["options"] = ENGINE["options"] | {"enforce_eager": True}  # it starts sooner
    learner = {"lr": 1e-6, "checkpoint_every": 20}
    graph = partial(graph_of, tiny, generator=generator, learner=learner, max_staleness=2, retries=0)
    with transfer_faults.victims(orders):
        result = run.run_graph(
            script, graph, prompts(), max_restarts=len(faults), freeze_timeout=20 if GPU else 8
        )
    report(result.metrics)
    audit(run.out)
    assert not any(orders.iterdir())
    assert len(replaced()) == len(faults)
    assert {line["outcome"] for line in read(run.out, "groups")} == {"trained"}
    assert max(gaps_at_lag_0(result.metrics)) < 0.03
    assert max(line["logprob_gap_mean"] for line in result.metrics) < 0.03


@pytest.mark.slow
@pytest.mark.vllm
def test_an_engine_of_two_workers_takes_weights_from_two_ranks(tiny, cluster, tmp_path):
    """With a tiny model on a GPU too: SmolLM2-360M's 15 heads cannot be divided between two workers."""
    options = {"tensor_parallel_size": 2, "enforce_eager": True}
    if CARDS == 1:
        options["worker_cls"] = "tests.helpers.shared_card_worker.SharedCardWorker"
        options |= {"distributed_executor_backend": "mp", "disable_custom_all_reduce": True}
    cluster.add_node(2, labels={nodes.MARKET_TYPE: "spot"})  # or the learner would take it
    for _ in range(2):
        cluster.add_node()
    generator = {"engine": "vllm", "replicas": 1, "options": options}
    graph = real(tiny, max_staleness=0, generator=generator, learner={"ranks": 2})
    with transfer_faults.small_buckets():
        assert_parity(result := graph.run(steps=4, out=tmp_path, max_restarts=0))
    report(result.metrics)
