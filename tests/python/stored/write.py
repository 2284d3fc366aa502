"""Stores, with the installed release, all that its users can store: python write.py FOLDER

Each folder here is named after the commit that wrote it, and is never written again. Use the oldest
torch that is supported, so that every version opens the files, and put tests/ on PYTHONPATH.
`expected.pt` has, for each file, its arguments and what it gave for them.
"""

import copy
import sys
import tempfile
from pathlib import Path

import fly_torch
import safetensors.torch
import torch
import transformers
from support import writers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

ops = torch.ops.fly
TINY = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
}


class EveryOp(nn.Module):
    def forward(self, x, weights, ids):
        parts = ops.quantize(weights, "mxfp4")
        first = [ops.pack(ops.unpack(parts[0][0], 4), 4), parts[1][0]]
        weight = ops.dequantize(first, "mxfp4", torch.float32)
        product = ops.linear(x, ops.quantize(weight, "nf4"), "nf4", weight[:, 0], [16, 64])
        return product + ops.moe_linear(x, parts, "mxfp4", ids)


def modules():
    def layer(format, **options):
        parts = ops.quantize(torch.randn(16, 64), format)
        return fly_torch.PackedLinear(parts, format, shape=(16, 64), **options)

    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8, bias=False))
    return {
        "plain": layer("mxfp4"),
        "bias": layer("nf4", bias=torch.randn(16)),
        "order": layer("int4", order=torch.randperm(64).int()),
        "order_and_bias": layer("nvfp4", bias=torch.randn(16), order=torch.randperm(64)),
        "quantized": fly_torch.quantize_(model, "gguf_q8_0"),
    }


def models():
    def loaded(writer, config):
        folder = Path(tempfile.mkdtemp())
        twin = transformers.AutoModelForCausalLM.from_config(config)
        return fly_torch.from_pretrained(writer(twin, folder) or folder)

    def gptq(twin, folder):
        writers.from_definition(twin, folder, "gptq_int4", bits=4, desc_act=True)

    wide = TINY | {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "vocab_size": 8}
    experts = transformers.GptOssConfig(**TINY, num_local_experts=3, num_experts_per_tok=2)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, attention_bias=True))
    result = {
        "gguf": loaded(
            writers.gguf_file, transformers.LlamaConfig(**TINY, tie_word_embeddings=True)
        ),
        "gpt_oss": loaded(writers.gpt_oss, experts),
        "gptq": loaded(gptq, transformers.LlamaConfig(**wide)),
        "llama": fly_torch.quantize_(llama.eval(), "int8"),
    }
    for model in result.values():
        model.name_or_path = model.config.name_or_path = ""
    return result


def programs(layer, x):
    """Graphs that were traced below autograd have private ops."""

    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(layer(x).square().sum(), x)[0]

    rows = {0: torch.export.Dim("rows")}
    every = x, torch.randn(3, 16, 64), torch.randint(3, x.shape[:1])
    yield "every_op", torch.export.export(EveryOp(), every, dynamic_shapes=(rows, None, rows))
    with torch.no_grad():
        yield "layer", torch.export.export(layer, (x,), dynamic_shapes=(rows,)).run_decompositions()
        yield "forward", torch.export.export(make_fx(layer)(x), (x,))
    yield "backward", torch.export.export(make_fx(gradient)(x), (x,))


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    expected, x, layers = {}, torch.randn(3, 64), modules()
    for name, module in layers.items():
        torch.save(module, folder / f"{name}.pt")
        safetensors.torch.save_file(module.state_dict(), folder / f"{name}.safetensors")
        expected[name] = (x,), module(x).detach()
    torch.save(torch.compile(copy.deepcopy(layers["bias"]), backend="fly"), folder / "compiled.pt")
    expected["compiled"] = expected["bias"]
    torch.save([fly_torch.ColwiseParallel(), fly_torch.RowwiseParallel()], folder / "styles.pt")

    for name, model in models().items():
        torch.save(model, folder / f"{name}.pt")
        model.save_pretrained(folder / name)
        ids = torch.randint(8, (2, 5))
        expected[name] = (ids,), model(ids).logits.detach()

    for name, program in programs(layers["order_and_bias"], x):
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
        arguments = program.example_inputs[0]
        expected[name] = arguments, program.module()(*arguments).detach()
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
