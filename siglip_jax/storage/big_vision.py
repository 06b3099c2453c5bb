"""big_vision's `.npz` checkpoints of SigLIP and fixed-resolution SigLIP 2. The sizes are read off the arrays."""

import functools
import math
import re
import zipfile
import zlib
from typing import Any

import jax
import ml_dtypes
import numpy as np
from etils import epath

from siglip_jax import cluster, trees
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import Architecture, ImageTower, TextTower
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.huggingface.tokenizers import read_tokenizer
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.storage.tensor_files import empty_for_device, local_copy

_ENCODERS = {"image": "img/Transformer", "text": "txt/Encoder_0"}
# The start of our name -> the start of theirs. The first that fits is taken.
_NAMES = {
    "image/patches": "img/embedding",
    "image/positions": "img/pos_embedding",
    "image/pool/mlp_norm": "img/MAPHead_0/LayerNorm_0",
    "image/pool": "img/MAPHead_0",
    "image/projector": "img/head",
    "text/tokens": "txt/Embed_0/embedding",
    "text/positions": "txt/pos_embedding",
    "text/projector": "txt/head",
    **{f"{ours}/blocks": f"{theirs}/encoderblock" for ours, theirs in _ENCODERS.items()},
    **{f"{ours}/final_norm": f"{theirs}/encoder_norm" for ours, theirs in _ENCODERS.items()},
    "log_scale": "t",
    "bias": "b",
}
_PARTS = {
    "attention_norm": "LayerNorm_0",
    "attention": "MultiHeadDotProductAttention_0",
    "mlp_norm": "LayerNorm_1",
    "mlp": "MlpBlock_0",
    "up": "Dense_0",
    "down": "Dense_1",
}
# Some checkpoints have a second table of text positions, which is added to the first.
_MORE_POSITIONS = "txt/Encoder_0/pos_embedding"
# By the size of the vocabulary, a model with the tokenizer that Google's checkpoints use.
_TOKENIZERS = {
    32_000: "google/siglip-base-patch16-224",
    250_000: "google/siglip-base-patch16-256-multilingual",
    256_000: "google/siglip2-base-patch16-224",
}
_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError)


class BigVisionModel(StoredModel):
    def __init__(self, path: epath.Path) -> None:
        self.reference, self._path = str(path), path
        try:
            self._archive = zipfile.ZipFile(local_copy(path))
            members = {re.sub(r"^(params/|opt/target/)|\.npy$", "", name): name for name in self._archive.namelist()}
            # A training checkpoint also holds the optimiser's state.
            self._members = {name: own for name, own in members.items() if re.fullmatch(r"(img|txt)/.*|t|b", name)}
            self._found = {name: self._shape_of(member) for name, member in self._members.items()}
            architecture = self._read_architecture()
        except UserError:
            raise
        except KeyError as error:
            raise UserError(f"{path} has no array {error}, so it is not a SigLIP checkpoint of big_vision.") from None
        except _DAMAGE as error:
            raise UserError(f"{path} is damaged, or not a fixed-resolution SigLIP checkpoint ({error}).") from None
        assert architecture.image
        preprocessing = Preprocessing(resolution=architecture.image.resolution)
        self.description = Description(family="dual_encoder", architecture=architecture, preprocessing=preprocessing)

    def _shape_of(self, member: str) -> tuple[int, ...]:
        with self._archive.open(member) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            return read(file)[0]

    def _read_blocks(self, tower: str) -> dict[str, Any]:
        """Its layers are either stacked under one name, or numbered."""
        block, query = f"{_ENCODERS[tower]}/encoderblock", f"{_PARTS['attention']}/query/kernel"
        if f"{block}/{query}" in self._found:
            depth = self._found[f"{block}/{query}"][0]
        else:
            depth = sum(bool(re.fullmatch(rf"{block}_\d+/{query}", name)) for name in self._found)
            block += "_0"
        width, heads, _ = self._found[f"{block}/{query}"][-3:]
        mlp_width = self._found[f"{block}/MlpBlock_0/Dense_0/kernel"][-1]
        return {"width": width, "depth": depth, "heads": heads, "mlp_width": mlp_width}

    def _read_architecture(self) -> Architecture:
        found = self._found
        (patch_size, _, _, _), (_, patches, _) = found["img/embedding/kernel"], found["img/pos_embedding"]
        image = ImageTower(
            **self._read_blocks("image"),
            patch_size=patch_size,
            resolution=math.isqrt(patches) * patch_size,
            projector="linear" if "img/head/kernel" in found else "none",
        )
        (vocab_size, _), (_, length, _) = found["txt/Embed_0/embedding"], found["txt/pos_embedding"]
        text = TextTower(**self._read_blocks("text"), vocab_size=vocab_size, length=length)
        return Architecture(image=image, text=text, embed_dim=found["txt/head/kernel"][-1], has_bias="b" in found)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tower, beside = self.description.architecture.text, self._path.parent / "tokenizer.json"
        if beside.exists():
            return Tokenizer.read(beside, length=tower.length)
        if tower.vocab_size not in _TOKENIZERS:
            raise UserError(f"{self._path} holds no tokenizer. Put the model's tokenizer.json beside it.")
        return read_tokenizer(Repository(_TOKENIZERS[tower.vocab_size]), length=tower.length)

    def weight_files(self) -> list[str]:
        return [str(self._path)]

    @functools.cached_property
    def _sources(self) -> dict[str, list[str]]:
        """For each of our arrays, theirs: one, or one for each layer. Only the shapes of attention's differ."""
        sources = {}
        for name, like in trees.by_name(self.shapes).items():
            start = next(start for start in _NAMES if f"{name}/".startswith(f"{start}/"))
            rest = "/".join(_PARTS.get(part, part) for part in name.removeprefix(start).split("/"))
            is_numbered = "/blocks/" in name and f"{_NAMES[start]}{rest}" not in self._found
            numbers = [f"_{layer}" for layer in range(like.shape[0])] if is_numbered else [""]
            sources[name] = [f"{_NAMES[start]}{number}{rest}" for number in numbers]
            for source in sources[name]:
                if source not in self._found or math.prod(self._found[source]) * len(numbers) != like.size:
                    raise UserError(f"{self._path} lacks {source}, or has it in a shape that does not fit the rest.")
        if unused := self._found.keys() - {_MORE_POSITIONS, *(own for group in sources.values() for own in group)}:
            raise UserError(f"{self._path} has arrays that SigLIP has no place for, such as {min(unused)}.")
        return sources

    def _array(self, name: str) -> np.ndarray:
        try:
            with self._archive.open(self._members[name]) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        except _DAMAGE as error:
            raise UserError(f"{self._path}: {name} cannot be read ({error}).") from None
        # NumPy stores bfloat16 as two bytes of no type.
        return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array

    def read(self, target: trees.Tree) -> trees.Tree:
        def read_array(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            array, sources = empty_for_device(like), self._sources[name]
            for part, source in zip(array.reshape(len(sources), -1), sources, strict=True):
                part[:] = self._array(source).ravel()
            if name == "text/positions" and _MORE_POSITIONS in self._found:
                array += self._array(_MORE_POSITIONS).reshape(like.shape).astype(like.dtype)
            return cluster.from_whole(array, like.sharding)

        return trees.from_names({name: read_array(name, like) for name, like in trees.by_name(target).items()})
