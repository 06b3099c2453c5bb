"""Our parameter names beside those of `transformers`. Loading and export both read these tables."""

from siglip_jax.storage.huggingface.weights import Linear, Table, Tensor, packed

_BLOCK = {
    "attention_norm": "layer_norm1",
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp/up": "mlp.fc1",
    "mlp/down": "mlp.fc2",
}


def _blocks(ours: str, theirs: str) -> Table:
    return {f"{ours}/blocks/{module}": f"{theirs}.encoder.layers.{{}}.{name}" for module, name in _BLOCK.items()}


def image_tower(theirs: str) -> Table:
    return {
        "image/patches": f"{theirs}.embeddings.patch_embedding",
        "image/positions": Tensor(f"{theirs}.embeddings.position_embedding.weight"),
        "image/class_token": Tensor(f"{theirs}.embeddings.class_embedding"),
        "image/input_norm": f"{theirs}.pre_layrnorm",  # So spelt in CLIP's checkpoints.
        **_blocks("image", theirs),
        "image/final_norm": f"{theirs}.post_layernorm",
        "image/pool/probe": Tensor(f"{theirs}.head.probe", leading_ones=1),
        **packed("image/pool/attention", f"{theirs}.head.attention.in_proj_"),
        "image/pool/attention/out": f"{theirs}.head.attention.out_proj",
        "image/pool/mlp_norm": f"{theirs}.head.layernorm",
        "image/pool/mlp/up": f"{theirs}.head.mlp.fc1",
        "image/pool/mlp/down": f"{theirs}.head.mlp.fc2",
    }


_TOWERS: Table = {
    **image_tower("vision_model"),
    "text/tokens": Tensor("text_model.embeddings.token_embedding.weight"),
    "text/positions": Tensor("text_model.embeddings.position_embedding.weight"),
    **_blocks("text", "text_model"),
    "text/final_norm": "text_model.final_layer_norm",
}
DUAL_ENCODERS: dict[str, Table] = {
    "siglip": {
        **_TOWERS,
        "text/projector": "text_model.head",
        "log_scale": Tensor("logit_scale", leading_ones=1),
        "bias": Tensor("logit_bias", leading_ones=1),
    },
    "clip": {
        **_TOWERS,
        "image/projector": "visual_projection",
        "text/projector": "text_projection",
        "log_scale": Tensor("logit_scale"),
    },
}
DUAL_ENCODERS["siglip2"] = {
    **DUAL_ENCODERS["siglip"],
    "image/patches": Linear("vision_model.embeddings.patch_embedding"),
}
