import pytest
import torch

from kernellib.incidents.turboquant import accuracy, real_cache
from kernellib.ops.turboquant import TurboQuant
from tests.ops.turboquant.calls import every_preset


@pytest.fixture(scope="module")
def real():
    return real_cache.load()


@every_preset
def test_what_is_read_back_is_what_a_decode_attends_to(real, name):
    """The stored layers stand for the KV heads of one request."""
    preset, tokens = TurboQuant(name, 64), real_cache.TOKENS
    cache = preset.new_cache(1, tokens, len(real.keys))
    preset.store(*(each[:, 0].transpose(0, 1).half() for each in (real.keys, real.values)), cache, torch.arange(tokens))
    query = real.queries[:, :, -1]
    output = preset.decode(query.flatten(0, 1)[None], cache, torch.tensor([[0]]), torch.tensor([tokens]))
    keys, values = accuracy.read_back(name, real.keys[:, 0], real.values[:, 0])
    expected = (query @ keys.mT / 8).softmax(-1) @ values
    torch.testing.assert_close(output.view_as(expected), expected, atol=1e-3, rtol=1e-3)


def test_the_errors_are_those_that_theory_gives(real):
    """Rounding to 3 bits of mantissa costs 2.7%, and the best 16 and 8 levels for a normal number 9.7% and 18.6%."""
    for name, expected in {"FP8": 0.027, "k8v4": 0.027, "4bit_nc": 0.097, "3bit_nc": 0.186}.items():
        assert real.errors(name)["keys"].tolist() == pytest.approx([expected] * len(real_cache.LAYERS), rel=0.1)
    assert tuple(real.same_token) == accuracy.CACHES
