"""The model that a command names: a hub repository, a folder or a GGUF file, packed or dense."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

from fly_torch._checkpoints import from_pretrained
from fly_torch._checkpoints.configs import read_config
from fly_torch._checkpoints.dense_models import pack_loaded
from fly_torch._checkpoints.diffusion import is_diffusion
from fly_torch._checkpoints.errors import NotPacked
from fly_torch._checkpoints.quantizer import FlyConfig
from fly_torch._checkpoints.safetensors_files import Folder
from fly_torch._checkpoints.skeletons import model_class
from fly_torch._integrations.disguises import packed_layers
from fly_torch._nn.activations import CHECKPOINT


class Source:
    def __init__(self, options: argparse.Namespace) -> None:
        self.name: str = options.model
        self.gguf_file: str | None = options.gguf_file
        if Path(self.name).is_file():
            self.name, self.gguf_file = str(Path(self.name).parent), Path(self.name).name
        self.hub = {
            name: value for name in ("revision", "subfolder") if (value := getattr(options, name))
        }
        self.folder = Folder(self.name, self.hub)
        self.other_tokenizer: str | None = options.tokenizer
        self._given, self._activations = options.model, options.activations
        dtype = options.dtype
        if dtype == "auto" and self.gguf_file:
            dtype = "float32" if options.device == "cpu" else "bfloat16"
        self._options = {"device_map": options.device, "dtype": getattr(torch, dtype, dtype)}
        # What its warnings would tell of, such as missing tensors, is an error here.
        transformers.logging.set_verbosity_error()

    def _is_diffusion_folder(self) -> bool:
        return not self.gguf_file and is_diffusion(self.folder)

    def language_model(self) -> Any:
        if self._is_diffusion_folder():
            raise ValueError(f"{self._given} is a diffusion model, which predicts no text")
        try:
            model = self._load(activations=self._activations)
        except NotPacked:
            model = self._load_dense()
        if self._activations not in (None, CHECKPOINT) and not packed_layers(model):
            raise ValueError(f"{self._given} has no packed layer for --activations: quantize it")
        if not (isinstance(model, transformers.PreTrainedModel) and model.can_generate()):
            raise ValueError(f"{self._given} is a {type(model).__name__}, which predicts no text")
        return model

    def packed_anew(self, packing: FlyConfig) -> Any:
        try:
            model = self._load()
        except NotPacked:
            if self.gguf_file or self._is_diffusion_folder():
                return self._load(quantization_config=packing)
            return self._load_dense(quantization_config=packing)
        if packed_layers(model):
            raise ValueError(
                f"{self._given} is quantised already, and the errors would add up: "
                "give the dense model"
            )
        pack_loaded(model, packing)
        return model

    def _load(self, **packing: Any) -> Any:
        options = self.hub | self._options | packing
        return from_pretrained(self.name, gguf_file=self.gguf_file, **options)

    def _load_dense(self, **packing: FlyConfig) -> Any:
        config = read_config(self.name, self.hub, {})
        model, report = model_class(config).from_pretrained(
            self.name,
            config=config,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **self.hub,
            **self._options,
            **packing,
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{self.name} lacks {len(missing)} tensors, such as {missing[0]}")
        for name, stored, wanted in sorted(report["mismatched_keys"]):
            raise ValueError(f"{name} has the shape {[*stored]}, but the config needs {[*wanted]}")
        return model

    def tokenizer(self, model: Any) -> Any:
        other = self.other_tokenizer
        own = {"gguf_file": self.gguf_file} if self.gguf_file else {"config": model.config}
        name, options = (other, {}) if other else (self.name, self.hub | own)
        problem = f"{other or self._given} has no tokenizer that opens"
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, **options
            )
        except Exception as error:
            raise ValueError(f"{problem}, so name a --tokenizer: {error}") from error
        # Where it finds no files, transformers makes one up from the special tokens.
        if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2:
            raise ValueError(f"{problem}, so name a --tokenizer")
        return tokenizer


def longest_input(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def expect_known_tokens(model: Any, ids: torch.Tensor) -> None:
    """On a GPU, an index out of range would end in an assertion that names no cause."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if size and (largest := int(ids.max())) >= size:
        raise ValueError(f"the tokenizer gave the token {largest}, but the model has only {size}")
