"""A dual encoder's kinds of evaluation, as members of a `Suite`."""

import dataclasses
from collections.abc import Sequence

from siglip_jax.data.groups import check_groups
from siglip_jax.data.labels import ClassPrompts
from siglip_jax.data.records import Selection, Source
from siglip_jax.errors import UserError
from siglip_jax.evaluation.details import NO_DETAILS, Details
from siglip_jax.evaluation.probe import probe_scores
from siglip_jax.evaluation.retrieval import RETRIEVAL_METRICS, Reranker, retrieval_scores
from siglip_jax.evaluation.suite import Scores, checked_records
from siglip_jax.evaluation.zeroshot import ZEROSHOT_METRICS, zeroshot_scores
from siglip_jax.inference.dual_encoder import DualEncoderModel, check_embeddings_fit
from siglip_jax.storage.description import Description


@dataclasses.dataclass
class _Scorer:
    source: Source
    description: Description
    details: Details = dataclasses.field(default=NO_DETAILS, kw_only=True)

    def check(self) -> None:
        if self.source.embedding_dim:
            check_embeddings_fit(
                self.source, self.description.architecture.embed_dim, self.description.image_fingerprint
            )
        elif self.description.preprocessing is None:
            raise UserError(
                f"{self.source.location.where} holds pictures, but this run has no image tower. Embed them."
            )


@dataclasses.dataclass
class Retrieval(_Scorer):
    reranker: Reranker | None = None
    metrics = RETRIEVAL_METRICS
    headline_metrics = tuple(metric for metric in RETRIEVAL_METRICS if metric.endswith("@1"))

    def __post_init__(self) -> None:
        if not self.source.has_captions:
            raise self.source.missing("caption")
        if not isinstance(self.source, Selection):  # A held-out split was checked with its training data.
            check_groups(self.source)

    def check(self) -> None:
        super().check()
        checked_records(self.source, "caption")

    def __call__(self, model: DualEncoderModel) -> Scores:
        return retrieval_scores(model, self.source, self.details, self.reranker)


@dataclasses.dataclass
class ZeroShot(_Scorer):
    templates: Sequence[str]
    metrics, headline_metrics = ZEROSHOT_METRICS, ZEROSHOT_METRICS[:1]

    def check(self) -> None:
        super().check()
        ClassPrompts(self.source, self.templates).names(
            str(record.label) for record in checked_records(self.source, "label")
        )

    def __call__(self, model: DualEncoderModel) -> Scores:
        return zeroshot_scores(model, self.source, self.templates, self.details)


@dataclasses.dataclass
class Probe(_Scorer):
    # The labelled data that it is fitted to.
    training: Source
    metrics = headline_metrics = ("probe_top1",)

    def check(self) -> None:
        super().check()
        for source in (self.source, self.training):
            if not source.has_labels:
                raise source.missing("label")
        checked_records(self.source, "label")

    def __call__(self, model: DualEncoderModel) -> Scores:
        return probe_scores(model, self.training, self.source)
