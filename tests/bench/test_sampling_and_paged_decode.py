"""The benchmarks' checks and rows on a CPU, with our own functions standing in for the peer."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from kernellib import ops
from kernellib.bench import paged_decode, sampling
from kernellib.bench.attention_peers import Requests, planned
from kernellib.bench.results import WrongResultError
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper

pytestmark = pytest.mark.usefixtures("fixed_clock")


SMALL_CASES = [
    sampling.Case(1024, 4, "peaked", top_k=5),
    sampling.Case(1024, 4, "peaked", top_p=0.5),
    sampling.Case(1024, 4, "peaked", min_p=0.1),
    sampling.Case(1024, 4, "flat", 50, 0.9, is_logits=True),
]


def test_sampling_rows(capsys):
    libraries = {"kernellib": ops.sampling, "peer": ops.sampling}
    rows = [sampling.measure(case, libraries, 4096, "cpu") for case in SMALL_CASES]
    assert {(row["floor_us"], row["scratch_share_of_input"]) for row in rows} == {(4, 64)}
    rows[0]["peers_us"]["peer"], rows[1]["peers_us"]["peer"] = 1.0, 16.0
    sampling.show(json.loads(json.dumps({"device": "card", **sampling.host_costs("cpu"), "rows": rows[:2]})))
    assert "2.00x in the geometric mean, and 0.50x at worst" in capsys.readouterr().out


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_a_sampler_that_ignores_its_filter_is_not_timed(case):
    peer = SimpleNamespace(**{case.function: lambda values, **_: values.argmin(1)})
    with pytest.raises(WrongResultError, match="drew 4 of 4 tokens that are filtered out"):
        sampling.measure(case, {"peer": peer}, 1, "cpu")


class FullLastPages(BatchDecodeWithPagedKVCacheWrapper):
    def plan(self, indptr, indices, last_page_len, *sizes, **options):
        super().plan(indptr, indices, torch.full_like(last_page_len, 16), *sizes, **options)


def test_only_a_right_paged_decode_is_timed():
    query, cache = torch.randn(2, 32, 128).bfloat16(), torch.randn(8, 2, 16, 8, 128).bfloat16()
    requests = Requests(query, torch.tensor([40, 3]).int(), torch.tensor([3, 1]), torch.randperm(8).int().view(2, 4))
    ours = {"table": paged_decode.from_table, "wrapper": partial(planned, BatchDecodeWithPagedKVCacheWrapper)}
    assert paged_decode.time_kernels(ours, requests, cache) == {"table": 2, "wrapper": 2}
    with pytest.raises(WrongResultError, match="peer's paged decode is off"):
        paged_decode.time_kernels({"peer": partial(planned, FullLastPages)}, requests, cache)
