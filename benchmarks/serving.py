"""`generate` after `compile_` on a GPU, where the bytes are not one dense model's weights alone: a
long context, a large batch, and experts."""

import argparse
import functools
from typing import Any, NamedTuple

import fly_torch
import generating
import torch
import transformers
from llamas import describe, model_for, random_gpt_oss
from processes import side_by_side
from report import Row, Tables, main, print_table

# Of a context, and new. The long one's buffers hold 8,192.
LONG, SHORT = (8192 - 250, 240), (64, 180)


class Case(NamedTuple):
    weights: str
    batch: int
    cache: str | None = None
    tokens: tuple[int, int] = generating.TOKENS["cuda"]
    # The case that it must beat, and by how much, or else the tokens a second that it must reach.
    peer: str | None = None
    target: float = 0


GROUPS = {
    "context": {
        "bf16 cache": Case("int4", 16, "bf16", LONG),
        "int4 cache": Case("int4", 16, "int4", LONG, "bf16 cache", 1.7),
    },
    "batches": {
        f"{weights}, {batch}": Case(weights, batch, "bf16", SHORT, f"bf16, {batch}", 1)
        for batch in (64, 128)
        for weights in ("bf16", "int4")
    },
    "experts": {"gpt-oss-20b": Case("gpt-oss", 1, target=450)},
}


def filled_cache(model: Any, case: Case) -> Any:
    torch.cuda.empty_cache()
    if case.cache is None:
        return None
    config = model.config
    cache: Any = transformers.DynamicCache(config=config)
    cache = cache if case.cache == "bf16" else fly_torch.PackedCache(config, case.cache)
    shape = case.batch, config.num_key_value_heads, case.tokens[0] - 1, config.head_dim
    states = torch.randn(shape, dtype=model.dtype, device=model.device)
    for layer in range(config.num_hidden_layers):
        cache.update(states, states, layer)
    return cache


def run_case(device: str, case: Case, layers: int) -> Row:
    if case.weights == "gpt-oss":
        model = random_gpt_oss(device, layers * 3 // 4)
    else:
        model = model_for(device, case.weights, layers)
    fly_torch.compile_(model)
    cache = functools.partial(filled_cache, model, case)
    generating.generate(model, case.batch, generating.READY, int, cache())
    row = {"compile_": generating.tokens_a_second(model, case.batch, case.tokens[1], cache())}
    row["bare"] = generating.bare_tokens_a_second(model, case.batch, cache())
    spent = generating.where_time_goes(model, case.batch, cache())
    return row | {f"{kind}, us": each for kind, each in spent.items()}


def missed(cases: dict[str, Case], rows: dict[str, Row], name: str, row: Row) -> list[str]:
    *_, peer, target = cases[name]
    least = target * (rows[peer]["compile_"] if peer else 1)
    return [f"{least:.0f} tokens/s"] * (row["compile_"] < least)


def measure(device: str, options: Any) -> Tables:
    tables: Tables = {}
    for group in options.groups if device == "cuda" else ():
        cases = GROUPS[group]
        model = "gpt-oss-20b's shapes" if group == "experts" else describe(device, options.layers)
        results = side_by_side(run_case, [(device, it, options.layers) for it in cases.values()])
        rows = dict(zip(cases, results, strict=True))
        tables[title := f"{device}: {group}, {model}, tokens/s"] = rows
        print_table(title, rows, functools.partial(missed, cases, rows))
    return tables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--layers", type=int, default=32, help="gpt-oss gets three quarters")
    main(parser, "serving", measure)
