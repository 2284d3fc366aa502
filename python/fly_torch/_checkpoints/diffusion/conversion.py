"""A single file has its authors' names, and diffusers converts them."""

from pathlib import Path
from typing import Any

from diffusers.loaders import single_file_model, single_file_utils

from fly_torch._checkpoints.diffusion.rows import Rows
from fly_torch._checkpoints.diffusion.single_files import PREFIX
from fly_torch._checkpoints.diffusion.weights import Weight
from fly_torch._checkpoints.errors import some
from fly_torch._checkpoints.stored import Layers
from fly_torch._nn.slots import find_slot


def _as_rows(weights: dict[str, Weight]) -> dict[str, Rows]:
    return {name: Rows.of(each) for name, each in weights.items()}


def usual_repository(weights: dict[str, Weight]) -> str | None:
    """That of the published model whose tensors these are, as diffusers tells."""
    try:
        kind = single_file_utils.infer_diffusers_model_type(_as_rows(weights))
    except LookupError:
        return None
    paths = single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]
    # That is its answer to all that it does not know.
    return None if kind == "v1" else str(paths["pretrained_model_name_or_path"])


def _converted(path: Path, tensors: dict[str, Rows], model: Any) -> dict[str, Any]:
    bare = {name.removeprefix(PREFIX): each for name, each in tensors.items()}
    if len(bare) < len(tensors):
        raise ValueError(f"{path} has a tensor both with and without the prefix {PREFIX}")
    kind = single_file_model._get_single_file_loadable_mapping_class(type(model))
    # Some models' own names and original names overlap, so a few strangers are not taken for proof.
    own = model.state_dict().keys()
    if kind is None or bare.keys() >= own or bare.keys() <= own:
        return bare
    loadable: Any = single_file_model.SINGLE_FILE_LOADABLE_CLASSES
    convert = loadable[kind]["checkpoint_mapping_fn"]
    try:
        result = convert(checkpoint=tensors, config=dict(model.config))
    except (LookupError, RuntimeError) as error:
        raise ValueError(
            f"{path} lacks a tensor of a {kind}, or has one of another shape: {error!r}"
        ) from error
    taken = {id(each) for each in result.values()}
    # What the conversion removed and did not use, it knows to be of no use.
    unread = {name: it for name, it in tensors.items() if isinstance(it, Rows) and not it.was_read}
    if left := [name for name, each in unread.items() if id(each) not in taken]:
        raise ValueError(
            f"{path} has the tensor {some(left)}, for which a {kind} has no place: remove it "
            "only if it changes no result"
        )
    return {name.removeprefix(PREFIX): each for name, each in result.items()}


def read_layers(path: Path, weights: dict[str, Weight], model: Any) -> Layers:
    packed, dense = {}, {}
    for key, tensor in _converted(path, _as_rows(weights), model).items():
        name = key.removesuffix(".weight")
        if not isinstance(tensor, Rows):
            dense[key] = tensor
        elif tensor.stored.format and name != key and find_slot(model, name):
            packed[name] = tensor.stored
        else:
            dense[key] = tensor.dense()
    layers = Layers(model, dense, own_names=True)
    for name, stored in packed.items():
        if (wanted := layers.shape_of(name)) != stored.shape:
            raise ValueError(
                f"the config gives {name} the shape {list(wanted)}, not {list(stored.shape)}"
            )
        layers.add(name, str(stored.format), stored.parts)
    return layers
