"""The README.md of an export: what the model is, where it came from, how it scored, and how to use it."""

import json
import re
from typing import Any, NamedTuple

from siglip_jax import markdown
from siglip_jax.storage.description import Description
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
_GENERATION = """from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

model, processor = AutoModelForImageTextToText.from_pretrained({name}), AutoProcessor.from_pretrained({name})
content = [dict(type="image", image=Image.open("photo.jpg")), dict(type="text", text="What is this?")]
options = dict(add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")
inputs = processor.apply_chat_template([dict(role="user", content=content)], **options)
written = model.generate(**inputs, max_new_tokens=64)[0, inputs["input_ids"].shape[1] :]
answer = processor.decode(written, skip_special_tokens=True).strip()"""
_SCORE = re.compile(
    r"(.*/)?(\w*recall@\d+|\w*top\d+|\w*(answer|caption)_loss|exact_match|num_images|num_conversations)"
)


class _Family(NamedTuple):
    """What a card says of one kind of model."""

    pipeline: str
    summary: str
    facts: dict[str, str]
    usage: str
    note: str


def _dual_encoder(description: Description, library: str) -> _Family:
    architecture, text = description.architecture, description.architecture.text
    facts = {
        "Text tower": f"{text.depth} layers of width {text.width}; {text.length} tokens, of {text.vocab_size:,}",
        "Embeddings": f"{architecture.embed_dim} numbers, compared by cosine",
    }
    probability = "The sigmoid of a logit is the probability that an image and a text match."
    note = probability if architecture.has_bias else "The softmax of an image's logits chooses among the texts."
    summary = "A model that embeds images and texts in one space"
    return _Family("zero-shot-image-classification", summary, facts, _USAGE[library], note)


def _vlm(description: Description, _: str) -> _Family:
    decoder, tokens = description.architecture.decoder, description.architecture.tokens_per_view
    facts = {
        "Decoder": f"{decoder.depth} layers of width {decoder.width}; a context of {decoder.context_length:,} tokens"
    }
    views = "cuts a picture into tiles" if description.cropping.by_default else "shows a picture whole, without tiles"
    note = f"The processor {views}. Each view takes {tokens} tokens."
    return _Family("image-text-to-text", "A model that answers questions about images", facts, _GENERATION, note)


def model_card(stored: StoredModel, parameters: int, library: str, folder_name: str, repository: str | None) -> str:
    """Of local files it gives only the last part of the name, since the card may be published."""
    description, saved = stored.description, stored.as_saved
    run, is_as_scored = getattr(saved, "run", None), description == saved.description
    image, family = description.architecture.image, (_vlm if description.chat else _dual_encoder)(description, library)
    base = run.config.init_from if run else saved.reference if stored.weight_files() else None
    base = base and base.partition("#")[0]
    size = f"up to {image.max_patches} patches" if image.max_patches else f"{image.resolution} px"
    header: dict[str, Any] = {"library_name": library, "pipeline_tag": family.pipeline}
    header |= {"tags": ["siglip-jax"]} | ({"base_model": base.partition("@")[0]} if base and is_hub_id(base) else {})
    facts = {
        "Image tower": f"{image.depth} layers of width {image.width}; {size}, patch {image.patch_size}",
        **family.facts,
        "Parameters": f"{parameters:,}",
        "Base model": _public_name(base) if base else "none" if run else "not recorded",
    }
    scores = {}
    if run:
        config, step = run.config, getattr(saved, "step")  # noqa: B009
        loss = "cross-entropy" if description.chat else config.loss.name
        facts["Training data"] = _public_name(config.data.train) if config.data.train else "a Python data set"
        facts["Training"] = f"{step:,} steps of {config.batch_size:,} examples, with the {loss} loss"
        held_out = "a held-out part of the training data" if config.data.holdout else "none"
        facts["Evaluation data"] = _public_name(config.data.eval) if config.data.eval else held_out
        rows = (row for row in run.rows() if row.get("step") == step and is_as_scored)
        scores = {
            key: f"{value:.4f}" if isinstance(value, float) else f"{value:,}"
            for row in rows
            for key, value in row.items()
            if _SCORE.fullmatch(key) and value is not None
        }
    name = repository or folder_name
    argument = f"{'hf-hub' if repository else 'local-dir'}:{name}" if library == "open_clip" else name
    # A backtick in a folder's name would end the code that quotes it.
    quoted, argument = (json.dumps(own).replace("`", "\\x60") for own in (name, argument))
    parts = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# {markdown.escaped(name.rpartition('/')[2])}",
        f"{family.summary}, exported from siglip-jax.",
        markdown.table(("", ""), facts.items()),
        "## Scores",
        markdown.table(("metric", "value"), scores.items()) if scores else "None were recorded for these weights.",
        "## Use",
        f"```python\n{family.usage.format(name=argument)}\n```",
        family.note,
        f"In JAX, `siglip_jax.load({quoted})` loads it.",
    ]
    return "\n\n".join(parts) + "\n"


def _public_name(reference: str) -> str:
    if is_hub_id(reference):
        return reference
    return ", ".join(part.partition("#")[0].rstrip("/").rpartition("/")[2] for part in reference.split("::"))
