"""BLIP checkpoints, for retrieval and for captioning."""

import dataclasses
from typing import Any

import numpy as np

from siglip_jax import cluster
from siglip_jax.data.images import Preprocessing
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import ImageTower, named_image_tower
from siglip_jax.models.fusion.blip import BlipArchitecture
from siglip_jax.models.fusion.blip_captioner import BlipCaptionerArchitecture
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface import configs, names
from siglip_jax.storage.huggingface.fusion import HuggingFaceFusion, by_class, layer_names, read_bert, word_names
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.huggingface.weights import Table, Tensor, packed
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree

# What `transformers` assumes for the keys that a config.json leaves out.
_IMAGE = dataclasses.replace(
    named_image_tower("B"), resolution=384, activation="gelu", norm_epsilon=1e-5, pooling="class_token"
)
_IMAGE_NAMES: Table = {
    **names.image_tower("vision_model"),
    "image/class_token": Tensor("vision_model.embeddings.class_embedding", leading_ones=2),
    "image/positions": Tensor("vision_model.embeddings.position_embedding", leading_ones=1),
    **packed("image/blocks/attention", "vision_model.encoder.layers.{}.self_attn.qkv."),
    "image/blocks/attention/out": "vision_model.encoder.layers.{}.self_attn.projection",
}


def open_blip(repository: Repository) -> StoredModel:
    kinds = {"BlipForImageTextRetrieval": _Retrieval, "BlipForConditionalGeneration": _Captioner}
    return by_class(repository, kinds)(repository)


def _read_preprocessing(repository: Repository, resolution: int) -> Preprocessing:
    settings = configs.image_settings(repository)
    size = settings.get("size", 384)
    if size not in (resolution, {"height": resolution, "width": resolution}):
        raise UserError(f"{repository.name}: its image processor resizes to {size}, for a tower of {resolution} px.")
    return configs.read_pixel_values(settings, dataclasses.replace(Preprocessing.clip(resolution), shorter_side=None))


class _Blip(HuggingFaceFusion):
    def __init__(self, repository: Repository) -> None:
        config: dict[str, Any] = repository.config.get("text_config") or {}
        super().__init__(repository, config.get("max_position_embeddings", 512))
        self._text_config = config
        self._image: ImageTower = configs.read_tower(_IMAGE, repository.config.get("vision_config") or {})
        # Generation ends at [SEP], whatever the config's eos_token_id says.
        self._text = read_bert(
            config, self.tokenizer, heads=8, vocab_size=30_524, eos_id=config.get("sep_token_id", 102)
        )

    def _describe(self, family: str, architecture: Any) -> None:
        preprocessing = _read_preprocessing(self._repository, self._image.resolution)
        self.description = Description(family=family, architecture=architecture, preprocessing=preprocessing)


class _Retrieval(_Blip):
    def __init__(self, repository: Repository) -> None:
        super().__init__(repository)
        image = dataclasses.replace(self._image, projector="linear")
        embed_dim = repository.config.get("image_text_hidden_size", 256)
        self._describe("blip_retrieval", BlipArchitecture(image=image, text=self._text, embed_dim=embed_dim))
        # The checkpoint has no temperature. This is the one that its training began with.
        self._log_scale = np.array(float(repository.config.get("logit_scale_init_value", 2.6592)), np.float32)

    def names(self) -> tuple[Table, str]:
        return {
            **_IMAGE_NAMES,
            "image/projector": "vision_proj",
            **word_names("text/words", "text_encoder.embeddings"),
            "text/bert/input_norm": "text_encoder.embeddings.LayerNorm",
            **layer_names("text/bert/blocks", "text_encoder.encoder.layer.{}"),
            "text/projector": "text_proj",
            "match_head": "itm_head",
        }, ""

    @property
    def stored_shapes(self) -> Tree:
        return _without_scale(self.shapes)

    def read(self, target: Tree) -> Tree:
        scale = {name: cluster.from_whole(self._log_scale, target[name].sharding) for name in {"log_scale"} & {*target}}
        return super().read(_without_scale(target)) | scale


def _without_scale(tree: Tree) -> Tree:
    return {name: part for name, part in tree.items() if name != "log_scale"}


class _Captioner(_Blip):
    def __init__(self, repository: Repository) -> None:
        super().__init__(repository)
        architecture = BlipCaptionerArchitecture(
            image=self._image,
            text=self._text,
            start_id=self._text_config.get("bos_token_id", 30_522),
            tied=any(own.get("tie_word_embeddings", True) for own in (repository.config, self._text_config)),
        )
        if not 0 <= architecture.start_id < self._text.vocab_size:
            raise ValueError(f"bos_token_id is {architecture.start_id}, in a vocabulary of {self._text.vocab_size}")
        self._describe("blip_captioner", architecture)

    def names(self) -> tuple[Table, str]:
        bert, head = "text_decoder.bert", "text_decoder.cls.predictions"
        words, output = f"{bert}.embeddings.word_embeddings.weight", f"{head}.decoder.weight"
        held = self._repository.tensor_files
        # Of two tied tensors, a file may hold either or both.
        table = {
            **_IMAGE_NAMES,
            **word_names("decoder/words", f"{bert}.embeddings"),
            "decoder/words/tokens": Tensor(words if words in held else output),
            "decoder/input_norm": f"{bert}.embeddings.LayerNorm",
            "decoder/transform": f"{head}.transform.dense",
            "decoder/final_norm": f"{head}.transform.LayerNorm",
            "decoder/output": Tensor(output),
            "decoder/output_bias": Tensor(f"{head}.decoder.bias" if f"{head}.decoder.bias" in held else f"{head}.bias"),
        }
        for layer in range(self._text.depth):
            table |= layer_names(f"decoder/layer_{layer}", f"{bert}.encoder.layer.{layer}")
        return table, rf"{head}\.(bias|decoder\.weight)"
