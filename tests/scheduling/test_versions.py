from hypothesis import given
from hypothesis import strategies as st

from asyncrl.scheduling.evaluation import EvalPins
from asyncrl.scheduling.versions import VersionTracker
from asyncrl.weights import Layout

EVENTS = st.tuples(st.sampled_from(["step", "pin", "unpin", "late pins", "begin", "end"]), st.integers(0, 2))


@given(st.lists(EVENTS, max_size=80))
def test_a_snapshot_is_kept_for_as_long_as_it_is_needed_and_no_longer(events):
    tracker, pins, kept, held, loading = VersionTracker(), EvalPins(), set(), [0, 0, 0], {}
    for event, generator in events:
        if event == "step":
            kept.add(version := tracker.newest + 1)
            tracker.publish(version, Layout("float32", ()))
        elif event == "pin":
            tracker.pin(pins := EvalPins(pins.serial + 1, tracker.newest, frozenset({generator})))
        elif event == "unpin":
            tracker.pin(pins := EvalPins(pins.serial + 1))
        elif event == "late pins":
            tracker.pin(EvalPins(pins.serial - 1, 0, frozenset({0, 1, 2})))
        elif event == "begin" and generator not in loading:
            due = pins.version if generator in pins.generators else tracker.newest
            version = tracker.begin_load(generator, held[generator])
            assert version == (due if due > held[generator] else None)
            loading |= {generator: version} if version else {}
        elif event == "end" and generator in loading:
            held[generator] = loading.pop(generator)
            tracker.end_load(generator)
        for version in tracker.take_unused():
            kept.remove(version)
        assert kept == {tracker.newest, pins.version, *loading.values()} - {0, None}
