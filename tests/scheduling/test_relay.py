from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from asyncrl.scheduling.relay import RelayPlan

HOSTS = st.lists(st.sampled_from("abcd"), min_size=1, max_size=24)


@given(HOSTS, st.randoms())
def test_a_version_leaves_the_learner_once_and_enters_each_host_once(hosts, random):
    plan = RelayPlan()
    for version in (1, 2, 3):
        order = random.sample(range(len(hosts)), len(hosts))
        first_choice = {n: next(iter(plan.begin(n, hosts[n], version)), "learner") for n in order}
        sent = Counter(first_choice.values())
        assert sent.pop("learner") == 1
        assert max(sent.values(), default=0) <= 2
        entered = [
            hosts[n] for n, other in first_choice.items() if other == "learner" or hosts[other] != hosts[n]
        ]
        assert sorted(entered) == sorted(set(hosts))


@given(HOSTS, st.lists(st.tuples(st.integers(0, 23), st.integers(0, 2))))
def test_an_engine_reads_only_from_those_that_began_its_version_before_it(hosts, events):
    """So no engines can wait for each other."""
    plan, held = RelayPlan(), {}
    for number, advance in events:
        number %= len(hosts)
        if not advance:
            plan.remove(number)
            held.pop(number, None)
            continue
        version = held.pop(number, 0) + advance
        assert all(held[source] == version for source in plan.begin(number, hosts[number], version))
        held[number] = version
