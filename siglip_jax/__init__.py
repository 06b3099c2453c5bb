"""Train, fine-tune and evaluate SigLIP and CLIP image-text models in JAX."""

import importlib
from typing import Any

from siglip_jax.errors import UserError

# Imported on first use, so that `siglip --help` does not wait for JAX.
_HOMES = {
    "Model": "inference.model",
    "DualEncoderModel": "inference.dual_encoder",
    "VisionLanguageModel": "inference.vlm",
    "load": "inference.loading",
    "generate": "inference.generate",
    "caption": "inference.captioning",
    "evaluate": "tasks.evaluate",
    "train": "tasks.entry",
    "resume": "tasks.entry",
    "build": "tasks.registry",
    "Task": "tasks.base",
    **dict.fromkeys(("ImageText", "SimClr"), "tasks.contrastive"),
    "Siglip2": "tasks.siglip2.task",
    "Caption": "tasks.caption.task",
    "Conversations": "tasks.caption.chat",
    **dict.fromkeys(("BatchTerm", "ExampleTerm", "State", "Ema", "Context"), "training.hooks"),
    "Description": "storage.description",
    "Preprocessing": "data.images",
    "read_checkpoint": "storage.run_folder",
    "classify": "inference.classify",
    "rescore": "inference.classify",
    "embed": "inference.embeddings",
    "Index": "inference.search",
    "search": "inference.search",
    "duplicates": "inference.collection",
    "score": "evaluation.pair_scores",
    "plot": "inference.plots",
    "export": "storage.huggingface.export",
    "merge": "inference.merging",
    "few_shot": "tasks.few_shot",
    "check_data": "tasks.data_check",
    "check": "experiments.preflight",
    "plan": "experiments.planning",
    "sweep": "experiments.sweeps",
    "default_config": "config.loading",
    "load_config": "config.loading",
}
__all__ = ["UserError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("models", "losses", "cluster", "allocator"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
