"""The share of the costliest tests that `make test` runs, to stay within 15 minutes. `make test-all` runs all."""

import re
import zlib
from collections import defaultdict

# A pattern of test ids, and one in how many of them is run. With 0, none is.
SHARES = {
    r"test_dry.py::test_every_op_has_its_shape.*\[(?!float32|bfloat16)": 0,
    r"test_dry.py::test_every_op_traces": 0,
    # `gpu/test_kernels.py` runs each op's CUDA too.
    r"test_registry.py::test_traced_results.*\[gpu-": 0,
    r"test_nvrtc.py::test_(a_program|every_elementwise_op)_builds": 6,
    r"test_planted_faults.py::test_no_kernel_has_undefined_behaviour": 8,
    r"::test_(compositions_to_second_order|second_derivatives)\[(?!default)": 0,
    r"test_rules.py::test_derivatives_of_both_modes.*complex": 3,
    r"::test_every_ordered_pair_of_transforms": 3,
    r"test_memory.py::test_random_writes": 3,
    r"test_distributions.py::test_gradients_are_those": 3,
    r"test_values.py::test_random_programs": 6,
    r"test_values.py::test_every_elementwise_op_on_awkward_values.(int8|int16|uint16|uint32|uint64)": 0,
    r"test_kernels.py::test_a_program_gives_what_numpy_gives": 3,
    r"test_toolchain.py::test_a_damaged_entry_is_built_again": 2,
    r"::test_(traced_results_and|random_calls_give|either_rule_gives|random_writes_through|traced_blocks).*\[sync": 0,
    r"test_executor.py::test_memory_stays_flat_over_many": 2,
    r"generated/test_programs.py::test_the_sanitizers": 0,
    r"test_shortcuts.py::test_every_op_and_its_rules.(?!float32)": 0,
    r"test_benchmarks.py::test_a_(model_races|race_keeps)": 0,
    r"test_operands.py::test_(a_function|the_drop_in)": 5,
    r"test_user_rules.py::test_(second|and_through|a_traced)": 3,
    r"test_registry.py::test_traced_results.*\[queued": 0,
    r"test_rules.py::test_derivatives_of_both_modes": 2,
    r"test_dry_cupy.py::": 3,
    r"distributed/test_training.py::test_a_profile": 0,
    r"test_convolution.py::test_random_calls_give": 2,
    r"test_memory.py::test_filling_an_array": 3,
}
# On each further Python, every core test runs, with one in so many of its other cases.
CORE_SHARE = 6
_ANY = re.compile("|".join(SHARES))


def _draw(item):
    return zlib.crc32(item.nodeid.encode())


def _is_in_sample(item):
    if not _ANY.search(item.nodeid):
        return True
    share = next(share for pattern, share in SHARES.items() if re.search(pattern, item.nodeid))
    return share > 0 and _draw(item) % share == 0


def sample(items, is_core):
    items = list(filter(_is_in_sample, items))
    if not is_core:
        return items
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    return [item for own in cases.values() for item in sorted(own, key=_draw)[: 1 + len(own) // CORE_SHARE]]
