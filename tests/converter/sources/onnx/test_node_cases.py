import random

from tests.converter.sources.onnx import node_cases

SHARE = 150


def test_a_seeded_share_of_onnxs_own_cases_passes_and_none_is_wrong():
    cases = random.Random(0).sample(sorted(node_cases.collect(), key=lambda case: case.name), SHARE)
    outcomes = {case.name: node_cases.run(case, exported=index % 2) for index, case in enumerate(cases)}
    assert not {name: reason for name, (outcome, reason) in outcomes.items() if outcome == "wrong"}
    assert sum(outcome == "passed" for outcome, _ in outcomes.values()) >= 0.9 * SHARE  # the full run demands 95%
