"""The routers of some published models, as their configurations give them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kernellib.ops import moe
from kernellib.ops.moe import _reference


@dataclass(frozen=True)
class Router:
    experts: int
    topk: int
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0

    @property
    def biased(self) -> bool:
        """Every model here that scores by sigmoid also has a bias."""
        return self.scoring == "sigmoid"

    def route(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        sizes = (self.topk, self.renormalize, self.groups, self.kept_groups)
        return moe.grouped_topk(logits, logits, *sizes, self.scoring, self.scale, bias)

    def steps(self, logits: Tensor, bias: Tensor | None) -> dict[str, list[float]]:
        """What the reference makes of one token's logits. The experts that it does not choose weigh 0."""
        scores, merits = _reference.scores_and_merits(logits[None], bias, self.scoring == "softmax")
        weights, ids = self.route(logits[None], bias)
        steps = {
            "logits": logits,
            "scores": scores,
            "merits": merits,
            "group_merits": _reference.group_merits(merits, self.groups, bias is not None),
            "weights": torch.zeros_like(scores).scatter(1, ids.long(), weights),
        }
        return {name: values.flatten().tolist() for name, values in steps.items()}

    def random_inputs(
        self, tokens: int, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> tuple[Tensor, Tensor | None]:
        """Seeded logits, and a bias if the model has one."""
        generator = torch.Generator().manual_seed(0)
        bias = 0.1 * torch.randn(self.experts, generator=generator)
        logits = torch.randn(tokens, self.experts, generator=generator)
        return logits.to(device, dtype), bias.to(device) if self.biased else None


MODELS = {
    "Mixtral-8x7B": Router(8, 2),
    "Qwen1.5-MoE-A2.7B": Router(60, 4, renormalize=False),
    "GPT-OSS-120B": Router(128, 4),
    "Qwen3-30B-A3B": Router(128, 8),
    "Qwen3.5-35B-A3B": Router(256, 8),
    "Qwen3-Next-80B-A3B": Router(512, 10),
    "GLM-4.5-Air": Router(128, 8, "sigmoid"),
    "DeepSeek-V2": Router(160, 6, renormalize=False, groups=8, kept_groups=3, scale=16.0),
    "DeepSeek-V3": Router(256, 8, "sigmoid", groups=8, kept_groups=4, scale=2.5),
    "Kimi K2": Router(384, 8, "sigmoid", scale=2.827),
}


def router(model: str) -> Router:
    if model not in MODELS:
        raise ValueError(f"model is {model!r}; expected one of {', '.join(MODELS)}")
    return MODELS[model]
