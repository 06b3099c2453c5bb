"""What both sides are given. It imports neither JAX nor PyTorch."""

from pathlib import Path
from typing import NamedTuple

MODEL, GENERATOR = "google/siglip-base-patch16-224", "HuggingFaceTB/SmolVLM-256M-Instruct"
LABELS = ["dog", "child", "bicycle"]
QUESTION, TOKENS = "Describe this image in detail.", 16


class Inputs(NamedTuple):
    """The small input or the large one. `folder` holds pictures, each with a caption file."""

    folder: Path

    @property
    def photos(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*.jpg")))

    @property
    def captions(self) -> list[str]:
        return [Path(photo).with_suffix(".txt").read_text() for photo in self.photos]

    @property
    def tokens(self) -> int:
        return TOKENS * (1 if len(self.photos) == 1 else 4)

    def beside(self, suffix: str) -> str:
        return f"{self.folder}{suffix}"
