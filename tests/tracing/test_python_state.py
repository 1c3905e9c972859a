"""Random programs that read and change Python state do the same with `rt.function` as without."""

import pytest

from tests.tracing.programs_with_state import compare, random_program

PROGRAMS = 30


@pytest.mark.parametrize("first", range(0, 4 * PROGRAMS, PROGRAMS))
def test_values_errors_and_effects_are_those_of_eager_code(first):
    calls = skipped = 0
    for seed in range(first, first + PROGRAMS):
        program = random_program(seed)
        difference, count = compare(program)
        assert difference is None, f"Seed {seed}: {difference}\n{program}"
        calls, skipped = calls + len(program.steps), skipped + count
    # Running every body would pass the above.
    assert skipped > calls / 4
