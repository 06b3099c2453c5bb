"""ViLT checkpoints."""

from siglip_jax.data.images import Preprocessing
from siglip_jax.models.fusion.single_stream import Head
from siglip_jax.models.fusion.vilt import ViltArchitecture
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface import configs
from siglip_jax.storage.huggingface.fusion import (
    HuggingFaceFusion,
    by_class,
    layer_names,
    read_bert,
    read_labels,
    word_names,
)
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.huggingface.weights import Table, Tensor

_HEADS: dict[str, Head] = {
    "ViltForImageAndTextRetrieval": "match",
    "ViltForQuestionAnswering": "question",
    "ViltModel": "none",
}


class HuggingFaceVilt(HuggingFaceFusion):
    def __init__(self, repository: Repository) -> None:
        config, head = repository.config, by_class(repository, _HEADS)
        super().__init__(repository, config.get("max_position_embeddings", 40))
        settings, patch_size = configs.image_settings(repository), config.get("patch_size", 32)
        architecture = ViltArchitecture(
            text=read_bert(config, self.tokenizer, length=40, token_types=config.get("type_vocab_size", 2)),
            head=head,
            labels=read_labels(config) if head == "question" else (),
            patch_size=patch_size,
            grid=config.get("image_size", 384) // patch_size,
            modalities=config.get("modality_type_vocab_size", 2),
            size_divisor=int(settings.get("size_divisor", 32)),
        )
        size = settings.get("size", 384)
        side = size if isinstance(size, int) else size["shortest_edge"]
        preprocessing = configs.read_pixel_values(settings, Preprocessing(resolution=side, filter="bicubic"))
        self.description = Description(family="vilt", architecture=architecture, preprocessing=preprocessing)

    def names(self) -> tuple[Table, str]:
        head = self.description.architecture.head
        base = "" if head == "none" else "vilt."
        layer = f"{base}encoder.layer.{{}}"
        return {
            **word_names("words", f"{base}embeddings.text_embeddings"),
            "word_norm": f"{base}embeddings.text_embeddings.LayerNorm",
            "patches": f"{base}embeddings.patch_embeddings.projection",
            "class_token": Tensor(f"{base}embeddings.cls_token", leading_ones=2),
            "positions": Tensor(f"{base}embeddings.position_embeddings", leading_ones=1),
            "modalities": Tensor(f"{base}embeddings.token_type_embeddings.weight"),
            **layer_names("stream/blocks", layer, inner="attention"),
            "stream/blocks/attention_norm": f"{layer}.layernorm_before",
            "stream/blocks/mlp_norm": f"{layer}.layernorm_after",
            "stream/final_norm": f"{base}layernorm",
            "stream/pooler": f"{base}pooler.dense",
            "stream/hidden": "classifier.0",
            "stream/head_norm": "classifier.1",
            "stream/head": "classifier.3" if head == "question" else "rank_output",
        }, ""
