"""VisualBERT checkpoints."""

import logging

from siglip_jax.errors import UserError
from siglip_jax.models.fusion.single_stream import Head
from siglip_jax.models.fusion.visual_bert import VisualBertArchitecture
from siglip_jax.storage.description import Description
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
    "VisualBertForPreTraining": "match",
    "VisualBertForQuestionAnswering": "question",
    "VisualBertForVisualReasoning": "classes",
    "VisualBertModel": "none",
}
# The released checkpoints have no tokenizer, and were trained with this one.
_BERT, _BERT_TOKENS = "google-bert/bert-base-uncased", 30_522
log = logging.getLogger(__name__)


class HuggingFaceVisualBert(HuggingFaceFusion):
    def __init__(self, repository: Repository) -> None:
        config, head, vocabulary = repository.config, by_class(repository, _HEADS), None
        if config.get("bypass_transformer"):
            raise UserError(f"{repository.name} sets bypass_transformer, which is not supported.")
        if config.get("vocab_size", _BERT_TOKENS) == _BERT_TOKENS and not repository.file("tokenizer.json"):
            log.info("%s has no tokenizer, so it gets that of %s.", repository.name, _BERT)
            vocabulary = Repository(_BERT)
        super().__init__(repository, config.get("max_position_embeddings", 512), vocabulary)
        architecture = VisualBertArchitecture(
            text=read_bert(config, self.tokenizer, token_types=config.get("type_vocab_size", 2)),
            head=head,
            labels=read_labels(config) if head in ("question", "classes") else (),
            region_dim=config.get("visual_embedding_dim", 512),
        )
        self.description = Description(family="visual_bert", architecture=architecture, preprocessing=None)

    def names(self) -> tuple[Table, str]:
        head = self.description.architecture.head
        base = "" if head == "none" else "visual_bert."
        return {
            **word_names("words", f"{base}embeddings"),
            "regions": f"{base}embeddings.visual_projection",
            "region_types": Tensor(f"{base}embeddings.visual_token_type_embeddings.weight"),
            "region_positions": Tensor(f"{base}embeddings.visual_position_embeddings.weight"),
            "bert/input_norm": f"{base}embeddings.LayerNorm",
            **layer_names("bert/blocks", f"{base}encoder.layer.{{}}"),
            "pooler": f"{base}pooler.dense",
            "head": "cls.seq_relationship" if head == "match" else "cls",
        }, r"cls\.predictions\..*|visual_bert\.pooler\..*"
