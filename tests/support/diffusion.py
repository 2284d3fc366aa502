"""Small diffusion transformers, with random weights."""

import diffusers
import torch

from support.targets import call_packed


def flux():
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(
        in_channels=64,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        axes_dims_rope=(8, 12, 12),
    ).eval()


def sd3():
    torch.manual_seed(0)
    return diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=64,
        caption_projection_dim=64,
        pooled_projection_dim=64,
        pos_embed_max_size=8,
    ).eval()


@torch.no_grad()
def prediction(model):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    inputs = {"encoder_hidden_states": random(1, 4, 64), "pooled_projections": random(1, 64)}
    if isinstance(model, diffusers.FluxTransformer2DModel):
        inputs |= {"hidden_states": random(1, 4, 64)}
        inputs |= {"img_ids": random(4, 3), "txt_ids": random(4, 3)}
    else:
        inputs |= {"hidden_states": random(1, 4, 4, 4)}
    return call_packed(model, timestep=torch.tensor([0.5]), **inputs).sample.float()


def assert_same_prediction(model, other):
    torch.testing.assert_close(prediction(model), prediction(other), atol=1e-4, rtol=1e-3)
