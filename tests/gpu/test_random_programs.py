"""Random programs on a card, against the oracle's bounds."""

import pytest

from tests.generated import targets
from tests.generated.generator import generate

pytestmark = pytest.mark.not_core


@pytest.mark.parametrize("target", targets.ON_A_CARD)
@pytest.mark.parametrize("first", range(0, 200, 10))
def test_random_programs_stay_within_the_oracles_bounds(first, target, gpu, real_gpus):
    if real_gpus is None:
        pytest.skip("needs a card; tests/generated runs these on the double")
    runs = (targets.Run(generate(seed), target) for seed in range(first, first + 10))
    # The third call is the first that replays a graph.
    found = [(run, run.complaint() or run.complaint() or run.complaint()) for run in runs]
    reports = [f"Seed {run.program.seed}: {complaint}\n{run.program}" for run, complaint in found if complaint]
    assert not reports, "\n".join(reports)
