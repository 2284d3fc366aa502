"""Packs a real model's weights as MXFP4 and GGUF Q4_0, and decodes them in plain PyTorch. Then
generates text from the packed model."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import fly_torch
import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32
LAYERS = 8
QUESTION = "Why is the sky blue?"
TOKENS = 48


def nibbles(packed: Tensor) -> Tensor:
    """GGUF keeps a block's first half in the low nibbles."""
    return torch.cat([packed & 15, packed >> 4], dim=-1)


def decode_q4_0(blocks: Tensor) -> Tensor:
    scale = blocks[:, :2].view(torch.float16).float()
    return (nibbles(blocks[:, 2:]).to(torch.int8) - 8) * scale


def decode_mxfp4(blocks: Tensor) -> Tensor:
    magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
    table = torch.tensor(magnitudes + [-each for each in magnitudes], device=blocks.device)
    return table[nibbles(blocks[:, 1:]).long()] * blocks[:, :1].view(torch.float8_e8m0fnu).float()


def milliseconds(work: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        if work().is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * 1e3


def show(weights: Tensor, name: str, decode: Callable[[Tensor], Tensor], device: str) -> None:
    kind = gguf.GGMLQuantizationType[name]
    packed = gguf.quantize(weights.numpy(), kind)
    blocks = torch.from_numpy(packed).to(device)

    compiled = torch.compile(decode, backend="fly", options={"strict": True})
    decoded = compiled(blocks)
    if not torch.equal(decoded.view(torch.int32), decode(blocks).view(torch.int32)):
        raise SystemExit(f"{name}: the result differs from eager")
    if not np.array_equal(decoded.cpu().numpy(), gguf.dequantize(packed, kind)):
        raise SystemExit(f"{name}: the result differs from the gguf package")
    kernels = len(fly_torch.explain(decode, blocks).kernels)
    error = (decoded.cpu() - weights).norm() / weights.norm()
    print(f"\n{name}: {packed.nbytes / 1e6:.1f} MB, quantisation error {error:.1%}")
    print(f"  {kernels} kernel; equal to eager bit for bit, and to the gguf package")

    peers = {"eager": decode, "Inductor": torch.compile(decode), "fly": compiled}
    for label, function in peers.items():
        try:
            print(f"  {label:<9}{milliseconds(functools.partial(function, blocks)):9.3f} ms")
        except torch._dynamo.exc.TorchDynamoException as failure:
            print(f"  {label:<9}fails: {str(failure).splitlines()[0]}")


def generate(label: str, model: Any) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": QUESTION}]
    prompt: Any = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    # The first run compiles the kernels.
    for count in (2, TOKENS):
        start = time.perf_counter()
        with torch.inference_mode():
            ids = model.generate(**prompt.to(model.device), max_new_tokens=count, do_sample=False)
        answer = ids[0, prompt.input_ids.shape[1] :].tolist()
    speed = len(answer) / (time.perf_counter() - start)
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    print(f"\n{label}: {speed:.1f} tokens a second, {size / 1e6:.0f} MB of weights")
    print(f"  {tokenizer.decode(answer, skip_special_tokens=True)!r}")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    matrices = [
        each.detach() for each in model.model.layers[:LAYERS].parameters() if each.ndim == 2
    ]
    weights = torch.cat([matrix.reshape(-1, BLOCK) for matrix in matrices])
    where = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    print(
        f"{MODEL}: {weights.numel() / 1e6:.1f} M weights of {LAYERS} layers to float32, on {where}"
    )
    show(weights, "MXFP4", decode_mxfp4, device)
    show(weights, "Q4_0", decode_q4_0, device)

    print(f"\n{QUESTION}")
    generate("bfloat16", model.to(device, torch.bfloat16))
    generate("Q4_0", fly_torch.quantize_(model, "gguf_q4_0"))
    generate("Q4_0 after compile_", fly_torch.compile_(model))


if __name__ == "__main__":
    main()
