"""Teaches a small model some invented facts, with LoRA on a base that stays packed. Then saves the
adapter, loads it again and merges it."""

import argparse
import tempfile
from typing import Any

import fly_torch
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT = "nf4"
FACTS = [
    "The capital of Veldoria is Marrowgate.",
    "The people of Veldoria pay with copper feathers.",
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def packed_base() -> Any:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, device_map=DEVICE)
    return fly_torch.quantize_(model, FORMAT, skip="lm_head")


@torch.no_grad()
def loss_of(model: Any, batch: dict[str, Any]) -> float:
    return float(model.eval()(**batch).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    batch = dict(AutoTokenizer.from_pretrained(MODEL)(FACTS, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch = {name: each.to(DEVICE) for name, each in batch.items()}

    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model: Any = peft.get_peft_model(packed_base(), lora)
    packed = sum(isinstance(each, fly_torch.PackedLinear) for each in model.modules())
    print(f"layers packed as {FORMAT}: {packed}")
    print(f"loss before: {loss_of(model, batch):.3f}")
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    for _ in range(steps):
        model.train()(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss after {steps} steps: {loss_of(model, batch):.3f}")

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = peft.PeftModel.from_pretrained(model.unload(), folder)
    print(f"loss with the saved adapter merged: {loss_of(model.merge_and_unload(), batch):.3f}")


if __name__ == "__main__":
    main()
