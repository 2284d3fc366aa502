"""The transformers config that a file's keys describe."""

import dataclasses
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

from fly_torch._checkpoints.gguf_files import Strings
from fly_torch._checkpoints.gguf_models.architectures import Architecture, Settings
from fly_torch._checkpoints.gguf_models.keys import Keys

# Gemma 4 ends a turn with any of these, and its keys name only one.
_GEMMA4_ENDS = (b"<eos>", b"<turn|>", b"<|tool_response>")


def _vocabulary(keys: Keys) -> int:
    """Checked first, so that no later step works on sizes that the file only claims."""
    embedding, width = keys.tensors.get("token_embd.weight"), keys.size("embedding_length")
    if embedding is None:
        raise ValueError(f"the tensor token_embd.weight is missing from {keys.file.path}")
    if embedding.shape[1:] != (width,):
        raise keys.refusal("embedding_length", f"that of token_embd.weight {[*embedding.shape]}")
    for name in ("block_count", "decoder_block_count"):
        if keys.size(name, 0) > len(keys.tensors):
            raise keys.refusal(name, f"less than the number of tensors, {len(keys.tensors)}")
    if keys.size("attention.head_count", 0, least=0) > width:
        raise keys.refusal("attention.head_count", f"at most {width}")
    keys.choice("embedding_length_out", width)
    rows, words = embedding.shape[0], keys.file.keys.get("tokenizer.ggml.tokens")
    keys.choice("vocab_size", rows)
    if "vocab_size" not in keys and isinstance(words, Strings) and len(words) != rows:
        raise ValueError(
            f"token_embd.weight of {keys.file.path} has {rows} rows, but tokenizer.ggml.tokens has "
            f"{len(words)} tokens: convert the model again"
        )
    return rows


def _drop_drafting_blocks(keys: Keys) -> int:
    """Gives the number of the other blocks. Those that predict further tokens come last."""
    count = keys.size("block_count")
    own: int = count - keys.size("nextn_predict_layers", 0, least=0)
    if own < 1:
        raise keys.refusal("nextn_predict_layers", f"less than {count}")
    drafting = set(map(str, range(own, count)))
    for name in [*keys.tensors]:
        if name.startswith("blk.") and name.split(".")[1] in drafting:
            del keys.tensors[name]
    return own


def _from_table(keys: Keys, table: dict[str, Any], wanted: set[str]) -> Settings:
    settings = {}
    for name, target in table.items():
        if target not in wanted or name.startswith("rope."):
            continue
        if name.endswith("epsilon"):
            settings[target] = keys.epsilon(rms="rms" in name)
        elif name == "attention.head_count_kv":
            heads = keys.size("attention.head_count")
            settings[target] = keys.size(name, heads)
            if heads % settings[target]:
                raise keys.refusal(name, f"a divisor of {heads}")
        # The tensors' shapes check a default width, and a context's length is only advice.
        elif name in keys or not name.endswith(("_length", "sliding_window", "vocab_size")):
            settings[target] = keys.size(name)
    return settings


def _token_ids(keys: Keys, kind: Any, vocabulary: int) -> Settings:
    """As in llama.cpp, an id outside the vocabulary is none."""

    def read(name: str, default: object = None) -> int | None:
        value = keys.file.keys.get(f"tokenizer.{name}", default)
        return value if type(value) is int and 0 <= value < vocabulary else None

    ids: Settings = {
        target: read(name, getattr(kind, target, None))
        for name, target in GGUF_CONFIG_MAPPING["tokenizer"].items()  # type: ignore[attr-defined]
    }
    ends = [ids["eos_token_id"], read("ggml.eot_token_id"), read("ggml.eom_token_id")]
    words = keys.file.keys.get("tokenizer.ggml.tokens")
    if keys.prefix == "gemma4." and isinstance(words, Strings):
        ends += [number for number, word in enumerate(words) if word in _GEMMA4_ENDS]
    ends = [each for each in dict.fromkeys(ends) if each is not None]
    return ids | {"eos_token_id": ends if len(ends) > 1 else next(iter(ends), None)}


def read_config(keys: Keys, architecture: Architecture) -> Any:
    vocabulary, blocks = _vocabulary(keys), _drop_drafting_blocks(keys)
    settings = architecture.settings(keys)
    kind: Any = CONFIG_MAPPING[settings.pop("model_type", architecture.model_type)]
    settings |= {"num_hidden_layers": blocks, "vocab_size": vocabulary}
    settings = {kind.attribute_map.get(name, name): value for name, value in settings.items()}
    table: Any = GGUF_CONFIG_MAPPING.get(architecture.table or architecture.model_type, {})
    wanted = {each.name for each in dataclasses.fields(kind)} - set(settings)
    table = {name: kind.attribute_map.get(target, target) for name, target in table.items()}
    settings |= _from_table(keys, table, wanted) | _token_ids(keys, kind, vocabulary)
    settings["tie_word_embeddings"] = "output.weight" not in keys.tensors
    keys.refuse_unused()
    try:
        return kind(**settings)
    except (StrictDataclassError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(
            f"the keys of {keys.file.path} give no {kind.__name__}: {reason}"
        ) from None
