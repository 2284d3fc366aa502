"""Packed embeddings, and the heads that are tied to them."""

import copy
import pickle

import fly_torch
import pytest
import torch
import transformers
from fly_torch._nn.slots import place, tie, tied_slots
from support.formats import BUILT_IN, random_parts
from support.targets import launches_during
from support.twins import assert_near, packed_and_twin
from torch import nn

IDS = torch.tensor([[5, 0, 63], [7, 7, 1]])
QUICK = ["int4", "nf4", "awq", "gguf_q4_k"]


@pytest.mark.parametrize(
    "format",
    [pytest.param(each, marks=[pytest.mark.long] * (each not in QUICK)) for each in BUILT_IN],
)
def test_an_embedding_decodes_only_its_rows(format):
    parts, order = random_parts(format, 64, 256, tame=True), torch.randperm(256)
    model = nn.Sequential(nn.Embedding(64, 256, padding_idx=1))
    layer = place(model, "0", fly_torch.PackedLinear(parts, format, None, (64, 256), order))
    assert (layer.num_embeddings, layer.embedding_dim, layer.padding_idx) == (64, 256, 1)
    assert torch.equal(model(IDS), layer.weight[IDS])
    with torch.profiler.profile(profile_memory=True) as profile:
        model(IDS)
    assert 0 < max(each.cpu_memory_usage for each in profile.events()) < 64 * 256
    for wrong in (64, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([[wrong]]))


def test_an_embedding_under_transforms():
    model, twin = packed_and_twin(nn.Sequential(nn.Embedding(64, 64)), "int8", embeddings=True)
    compiled = torch.compile(model, backend="fly", fullgraph=True, dynamic=True)
    exported = torch.export.export(model, (IDS,)).module()
    for each in (compiled, torch.vmap(model), exported):
        assert torch.equal(each(IDS), twin(IDS))
    for ids in (IDS[0, 0], IDS[:0], IDS.t().int()):
        assert torch.equal(model(ids), twin(ids))


def gemma():
    config = transformers.Gemma3TextConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=64,
    )
    return transformers.Gemma3ForCausalLM(config).eval()


def is_tied(model):
    pairs = zip(model.lm_head.parts, model.model.embed_tokens.parts, strict=True)
    return all(head is rows for head, rows in pairs)


@torch.no_grad()
def test_a_scaled_embedding_and_its_head_share_their_parts():
    model, twin = packed_and_twin(gemma(), "int8", embeddings=True)
    result, decodes = launches_during(lambda: model(IDS).logits, "dequantize")
    assert_near(result, twin(IDS).logits)
    assert not decodes
    model.tie_weights()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_tied(each) and torch.equal(each(IDS).logits, result)
    state = {key: each.clone() for key, each in model.state_dict().items()}
    assert is_tied(model.half().to("meta"))
    model.float().load_state_dict(state, assign=True)
    assert is_tied(model)
    model.lm_head.unpack_()
    assert type(model.lm_head) is nn.Linear and not model.model.embed_tokens._tied
    assert torch.equal(model.lm_head.weight, twin.lm_head.weight)


def test_a_tied_head_stays_dense_unless_embeddings_are_asked_for():
    with pytest.warns(UserWarning, match=r"lm_head \(16,384 bytes\).*embeddings=True"):
        model = fly_torch.quantize_(gemma(), "int8")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_ties_are_found_before_transformers_has_made_them():
    with torch.device("meta"):
        model = gemma()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    ((rows, head),) = tied_slots(model)
    place(model, rows, fly_torch.PackedLinear(random_parts("int8", 64, 64), "int8"))
    assert tie(model, head, rows) is model.lm_head and is_tied(model)
    assert not model.all_tied_weights_keys
