"""The README.md of an export: what the model is, where it came from, how it scored, and how to use it."""

import json
import re
from typing import Any

from siglip_jax import trees
from siglip_jax.storage.huggingface.repository import is_hub_id
from siglip_jax.storage.stored_model import StoredModel

_USAGE = {
    "transformers": """from PIL import Image
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained({name}), AutoProcessor.from_pretrained({name})
images, texts = [Image.open("photo.jpg")], ["a cat", "a dog"]
inputs = processor(text=texts, images=images, padding="max_length", truncation=True, return_tensors="pt")
logits = model(**inputs).logits_per_image""",
    "open_clip": """import open_clip
from PIL import Image

model, preprocess = open_clip.create_model_from_pretrained({name})
tokenizer = open_clip.get_tokenizer({name})
logits, _ = model.eval().get_logits(preprocess(Image.open("photo.jpg"))[None], tokenizer(["a cat", "a dog"]))""",
}
_SCORE = re.compile(r"(.*/)?(\w*recall@\d+|\w*top\d+|num_images)")


def model_card(stored: StoredModel, library: str, folder_name: str, repository: str | None) -> str:
    """Of local files it gives only the last part of the name, since the card may be published."""
    architecture = stored.description.architecture
    image, text, run = architecture.image, architecture.text, getattr(stored, "run", None)
    base = run.config.init_from if run else stored.reference if stored.weight_files() else None
    header: dict[str, Any] = {"library_name": library, "pipeline_tag": "zero-shot-image-classification"}
    header |= {"tags": ["siglip-jax"]} | ({"base_model": base.partition("@")[0]} if base and is_hub_id(base) else {})
    facts = {
        "Image tower": f"{image.depth} layers of width {image.width}; {image.resolution} px, patch {image.patch_size}",
        "Text tower": f"{text.depth} layers of width {text.width}; {text.length} tokens, of {text.vocab_size:,}",
        "Embeddings": f"{architecture.embed_dim} numbers, compared by cosine",
        "Parameters": f"{trees.count(stored.shapes):,}",
        "Base model": _public_name(base) if base else "none" if run else "not recorded",
    }
    scores = {}
    if run:
        config, step = run.config, getattr(stored, "step")  # noqa: B009
        facts["Training data"] = _public_name(config.data.train) if config.data.train else "a Python data set"
        facts["Training"] = f"{step:,} steps of {config.batch_size:,} examples, with the {config.loss.name} loss"
        held_out = "a held-out part of the training data" if config.data.holdout else "none"
        facts["Evaluation data"] = _public_name(config.data.eval) if config.data.eval else held_out
        rows = (row for row in run.rows() if row.get("step") == step)
        scores = {
            key: value for row in rows for key, value in row.items() if _SCORE.fullmatch(key) and value is not None
        }
    name = repository or folder_name
    argument = f"{'hf-hub' if repository else 'local-dir'}:{name}" if library == "open_clip" else name
    probability = "The sigmoid of a logit is the probability that an image and a text match."
    parts = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# {name.rpartition('/')[2]}",
        "A model that embeds images and texts in one space, exported from siglip-jax.",
        _table("", "", facts),
        "## Scores",
        _table("metric", "value", {k: f"{v:.4f}" if isinstance(v, float) else f"{v:,}" for k, v in scores.items()})
        if scores
        else "None were recorded for these weights.",
        "## Use",
        f"```python\n{_USAGE[library].format(name=json.dumps(argument))}\n```",
        probability if architecture.has_bias else "The softmax of an image's logits chooses among the texts.",
        f"In JAX, `siglip_jax.load({json.dumps(name)})` loads it.",
    ]
    return "\n\n".join(parts) + "\n"


def _public_name(reference: str) -> str:
    if is_hub_id(reference):
        return reference
    return ", ".join(part.partition("#")[0].rstrip("/").rpartition("/")[2] for part in reference.split("::"))


def _table(left: str, right: str, rows: dict[str, str]) -> str:
    lines = [(left, right), ("---", "---"), *rows.items()]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
