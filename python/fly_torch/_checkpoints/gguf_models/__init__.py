"""A language model in a GGUF file, as a transformers model's config and tensors."""

from fly_torch._checkpoints.gguf_files import GgufFile
from fly_torch._checkpoints.gguf_models.architectures import ARCHITECTURES
from fly_torch._checkpoints.gguf_models.configs import read_config
from fly_torch._checkpoints.gguf_models.keys import Keys
from fly_torch._checkpoints.gguf_models.weights import Filler
from fly_torch._checkpoints.stored import Checkpoint


def read(file: GgufFile) -> Checkpoint:
    if (kind := str(file.keys.get("general.type"))) in ("adapter", "imatrix", "mmproj"):
        raise ValueError(f"{file.path} has the general.type {kind}: give the model's own file")
    if (name := str(file.keys.get("general.architecture"))) not in ARCHITECTURES:
        raise ValueError(
            f"the GGUF architecture {name[:80]!r} is not supported: expected general.architecture "
            f"to be one of {', '.join(ARCHITECTURES)}"
        )
    architecture = ARCHITECTURES[name]
    config = read_config(Keys(file, name), architecture)
    checkpoint = Checkpoint(config, {}, own_names=True)
    checkpoint.files = list(file.mapped)
    Filler(file, name, checkpoint).fill(architecture.undo(name, config))
    return checkpoint
