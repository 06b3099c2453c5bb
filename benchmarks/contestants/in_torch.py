"""open_clip and transformers."""

import functools
import itertools
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.contestants import inputs
from benchmarks.measuring import lap

Work = Callable[[], Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True
mixed_precision = functools.partial(torch.autocast, DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")
_TIMM_NAMES = {
    r"embeddings.patch_embedding": "patch_embed.proj",
    r"embeddings.position_embedding.weight": "pos_embed",
    r"encoder.layers": "blocks",
    r"layer_norm": "norm",
    r"self_attn.in_proj_": "attn.qkv.",
    r"self_attn.out_proj": "attn.proj",
    r"post_layernorm": "norm",
    r"head.probe": "head.latent",
    r"attention.out_proj": "proj",
    r"head.layernorm": "head.norm",
    r"^head": "attn_pool",
}
_TEXT_NAMES = {
    r"embeddings.token_embedding": "token_embedding",
    r"embeddings.position_embedding.weight": "positional_embedding",
    r"encoder.layers": "transformer.resblocks",
    r"final_layer_norm": "ln_final",
    r"layer_norm": "ln_",
    r"self_attn": "attn",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
    r"^head": "text_projection",
}


def device_peak_mib() -> float:
    return torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else 0


def loss(name: str, batch: int, chunk_size: int = 0) -> Work:
    from open_clip.loss import ClipLoss, SigLipLoss

    x, y = (torch.from_numpy(side).to(DEVICE).requires_grad_() for side in inputs.embeddings(batch))
    function, bias = (
        (SigLipLoss(chunk_size=chunk_size), torch.tensor(-10.0)) if name == "sigmoid" else (ClipLoss(), None)
    )

    def work() -> Any:
        value = function(x, y, torch.tensor(10.0), bias)
        return [value.item(), *(part[:64].norm().item() for part in torch.autograd.grad(value, (x, y)))]

    return work


def _as_open_clip(source: Any) -> Any:
    """open_clip's own SigLIP modules, with the weights of a `transformers` model."""
    from open_clip.model import CustomTextCLIP

    vision, text = source.config.vision_config, source.config.text_config
    shape = {
        "embed_dim": vision.hidden_size,
        "depth": vision.num_hidden_layers,
        "num_heads": vision.num_attention_heads,
    }
    shape |= {"img_size": vision.image_size, "patch_size": vision.patch_size, "act_layer": "gelu_tanh"}
    vision_cfg = {"image_size": vision.image_size, "timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map"}
    vision_cfg |= {"timm_proj": "none", "timm_model_kwargs": shape}
    text_cfg = {
        "context_length": text.max_position_embeddings,
        "vocab_size": text.vocab_size,
        "width": text.hidden_size,
    }
    text_cfg |= {"heads": text.num_attention_heads, "layers": text.num_hidden_layers, "no_causal_mask": True}
    text_cfg |= {
        "proj_bias": True,
        "pool_type": "last",
        "norm_kwargs": {"eps": 1e-6},
        "act_kwargs": {"approximate": "tanh"},
    }
    model = CustomTextCLIP(vision.hidden_size, vision_cfg, text_cfg, init_logit_bias=-10)
    for theirs, target, names in (
        (source.vision_model, model.visual.trunk, _TIMM_NAMES),
        (source.text_model, model.text, _TEXT_NAMES),
    ):
        weights, shapes = theirs.state_dict(), target.state_dict()
        for name in [name for name in weights if "q_proj" in name]:
            weights[name.replace("q_proj.", "in_proj_")] = torch.cat(
                [weights.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
            )
        for name in [name for name in weights if name.startswith("head.attention.in_proj_")]:
            kind = name.rpartition("_")[2]
            weights[f"head.q.{kind}"], weights[f"head.kv.{kind}"] = weights.pop(name).tensor_split([vision.hidden_size])
        for pattern, replacement in names.items():
            weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
        target.load_state_dict({name: value.reshape(shapes[name].shape) for name, value in weights.items()})
    model.logit_scale.data.fill_(source.logit_scale.item())
    model.logit_bias.data.fill_(source.logit_bias.item())
    return model


def step(
    library: str, weights: str, batch: int, microbatch: int | None = None, compiled: bool = False, steps: int = 1
) -> Work:
    """With a `microbatch`, the algorithm of open_clip's --accum-freq."""
    import transformers
    from open_clip.loss import SigLipLoss

    model = transformers.SiglipModel.from_pretrained(weights).train()
    vision, text = model.config.vision_config, model.config.text_config
    pixels, ids = inputs.training_batch(batch, vision.image_size, text.max_position_embeddings, text.vocab_size)
    images, ids = (
        (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1).to(DEVICE),
        torch.from_numpy(ids).long().to(DEVICE),
    )
    model = (_as_open_clip(model) if library == "open_clip" else model).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, (0.9, 0.95), fused=True)
    forward, criterion = mixed_precision()(torch.compile(model) if compiled else model), SigLipLoss()

    def losses() -> Any:
        if library == "transformers":
            yield forward(input_ids=ids, pixel_values=images, return_loss=True).loss
        elif not microbatch:
            yield criterion(*forward(images, ids))
        else:
            parts = list(zip(images.split(microbatch), ids.split(microbatch), strict=True))
            with torch.no_grad():
                cached = [forward(*part)[:2] for part in parts]
            for number, part in enumerate(parts):
                *fresh, scale, bias = forward(*part)
                sides = zip(*cached[:number], fresh, *cached[number + 1 :], strict=True)
                # Each pass sees the whole loss, so the two scalars take their gradient from the first alone.
                yield criterion(*map(torch.cat, sides), *(x.detach() if number else x for x in (scale, bias)))

    def take_step() -> Any:
        optimizer.zero_grad()
        for value in losses():
            value.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return torch.stack([value.detach(), norm])

    return lambda: torch.stack([take_step() for _ in range(steps)]).tolist()[0]


def embed(model: str, tower: str, count: int) -> Work:
    import transformers

    loaded, processor = (
        transformers.AutoModel.from_pretrained(model).to(DEVICE),
        transformers.AutoProcessor.from_pretrained(model),
    )
    # Torchvision's resize, the default where it is installed, gives slightly different pixels.
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    items = (
        {"images": inputs.photos(count)}
        if tower == "image"
        else {"text": inputs.captions(count), "padding": "max_length"}
    )
    encode = loaded.get_image_features if tower == "image" else loaded.get_text_features

    @torch.inference_mode()
    @mixed_precision()
    def work() -> Any:
        features = encode(**processor(**items, return_tensors="pt").to(DEVICE)).pooler_output
        return torch.nn.functional.normalize(features.float())[0, :32].tolist()

    return work


def generate(model: str, tokens: int, crops: bool = False) -> Work:
    import transformers

    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(DEVICE)
    processor = transformers.AutoProcessor.from_pretrained(model, backend="pil")
    content = [{"type": "image"}, {"type": "text", "text": inputs.QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    photos = inputs.photos(1)

    def note_time(_: Any, scores: Any) -> Any:
        lap()
        return scores

    def work() -> Any:
        given = processor(text=text, images=photos, do_image_splitting=crops, return_tensors="pt").to(DEVICE, dtype)
        return loaded.generate(**given, max_new_tokens=tokens, do_sample=False, logits_processor=[note_time])[
            0, given["input_ids"].shape[1] :
        ].tolist()

    return work


def loader(shards: str, batch: int, batches: int) -> Work:
    import open_clip
    from open_clip.model_traits import CLIP_TRAITS
    from open_clip_train.data import get_wds_dataset

    torch.set_num_threads(1)
    args = types.SimpleNamespace(
        train_data=shards, train_num_samples=batch * batches, batch_size=batch, workers=0, seed=0
    )
    vars(args).update(
        world_size=1, rank=0, train_data_upsampling_factors=None, persistent_workers=False, variable_text=False
    )
    data = get_wds_dataset(
        args,
        open_clip.image_transform(224, is_train=True),
        True,
        tokenizer=open_clip.SimpleTokenizer(),
        model_traits=CLIP_TRAITS,
    )

    def work() -> Any:
        sizes = [rows["image"].numel() for rows in itertools.islice(data.dataloader, batches)]
        return [len(sizes), sizes[0]]

    return work
