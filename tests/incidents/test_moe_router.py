import ctypes
import shutil
import subprocess

import pytest
import torch

from kernellib.incidents.moe import balance as moe_balance
from kernellib.incidents.moe import cases as moe_cases
from kernellib.incidents.moe.models import MODELS, Router
from kernellib.ops import moe

# Threads take turns, so a first pass over a block stands in for its barrier.
ON_A_CPU = """
#include <math.h>
#define __global__
#define __shared__ static
#define __syncthreads() if (!past_barrier) return
struct { int x; } blockIdx, threadIdx;
bool past_barrier;
%s
extern "C" void launch(int rows, const float* logits, float* weights, int* ids, int experts, int topk) {
  for (blockIdx.x = 0; blockIdx.x < rows; ++blockIdx.x)
    for (int pass = 0; pass < 2; ++pass)
      for (past_barrier = pass, threadIdx.x = 0; threadIdx.x < experts; ++threadIdx.x)
        route(logits, weights, ids, experts, topk);
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("widened", [False, True])
def test_the_cuda_router_is_right_at_a_small_size(widened, tmp_path):
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "router.so"]
    subprocess.run(command, input=ON_A_CPU % moe_cases.router_source(widened), text=True, check=True)
    logits = (Router(60, 4).random_inputs(9)[0] * 2).round()  # With many ties.
    weights, ids = torch.zeros(9, 4), torch.zeros(9, 4, dtype=torch.int32)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (logits, weights, ids)]
    ctypes.CDLL(tmp_path / "router.so").launch(9, *pointers, 60, 4)
    torch.testing.assert_close((weights, ids), moe.moe_fused_topk(logits, 4, False))


def test_a_learned_bias_evens_out_a_batch_that_it_has_not_seen():
    training, serving = moe_balance.batches(2048, 60)
    biases = moe_balance.learn_bias(training, 4), None
    applied, ignored = (moe_balance.load(moe.moe_fused_topk(serving, 4, True, bias)[1], 60) for bias in biases)
    assert applied.mean() == pytest.approx(1)
    assert applied.max() < 1.5 < 2.5 < ignored.max()


def test_a_token_is_rerouted_only_if_its_set_of_experts_changes():
    assert moe_balance.share_rerouted(torch.tensor([[1, 2], [1, 2]]), torch.tensor([[2, 1], [1, 3]])) == 0.5


def test_the_steps_of_a_token_lead_to_its_weights():
    router = MODELS["DeepSeek-V3"]
    logits, bias = router.random_inputs(1)
    steps = {name: torch.tensor(values) for name, values in router.steps(logits[0], bias).items()}
    chosen = steps["weights"].nonzero().flatten()
    assert len(chosen) == 8
    assert set((chosen // 32).tolist()) <= set(steps["group_merits"].topk(4).indices.tolist())
    torch.testing.assert_close(steps["merits"], logits[0].sigmoid() + bias)
    torch.testing.assert_close(steps["weights"][chosen], 2.5 * steps["scores"][chosen] / steps["scores"][chosen].sum())
