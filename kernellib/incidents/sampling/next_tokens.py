"""Real next-token logits, stored so that the notebook needs no model. Running this module records them again."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernellib.stored import NOTEBOOKS

# By Hugging Face, under Apache-2.0.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("The meeting was moved to next", "For dinner tonight I am going to cook", "She opened the door and saw a")
FILE = NOTEBOOKS / "data" / "next_tokens.npz"
NAMED_TOKENS = 4


class NextTokens(NamedTuple):
    prompts: list[str]
    logits: Tensor
    # The text of each prompt's likeliest tokens.
    likeliest: list[list[str]]


def load(device: str = "cpu") -> NextTokens:
    with np.load(FILE) as stored:
        logits = torch.from_numpy(stored["logits"]).float().to(device)
        return NextTokens(stored["prompts"].tolist(), logits, stored["likeliest"].tolist())


def record() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        logits = torch.stack([model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1] for prompt in PROMPTS])
    # fp16 halves the file, and has the ties that a served model's logits have.
    logits = logits.half()
    likeliest = [[tokenizer.decode(token) for token in row] for row in logits.topk(NAMED_TOKENS).indices.tolist()]
    np.savez_compressed(FILE, prompts=PROMPTS, logits=logits.numpy(), likeliest=np.array(likeliest))


if __name__ == "__main__":
    record()
