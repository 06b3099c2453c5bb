"""`MODEL#max_patches=N`: a NaFlex model with another budget than its own."""

import dataclasses
import re
from typing import Any

from siglip_jax.errors import UserError
from siglip_jax.storage.huggingface.configs import checked_budget
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree

OPTION = re.compile(r"(.+)#max_patches=(.*)", re.DOTALL)


class WithBudget(StoredModel):
    def __init__(self, model: StoredModel, budget: str) -> None:
        self._model, self.reference = model, f"{model.reference}#max_patches={budget}"
        description = model.description
        if not (description.preprocessing and description.preprocessing.max_patches):
            raise UserError(
                f"{model.reference} has a fixed resolution, and so no budget of patches. "
                "Fine-tuning with --config.model.image.max_patches=N makes a NaFlex model of it."
            )
        count = checked_budget(int(budget) if re.fullmatch("[0-9]{1,9}", budget) else budget, self.reference)
        image = dataclasses.replace(description.architecture.image, max_patches=count)
        self.description = dataclasses.replace(
            description,
            architecture=dataclasses.replace(description.architecture, image=image),
            preprocessing=description.preprocessing.with_budget(count, image.patch_size),
        )

    @property
    def tokenizer(self) -> Any:
        return self._model.tokenizer

    @property
    def as_saved(self) -> StoredModel:
        return self._model

    def read(self, target: Tree) -> Tree:
        return self._model.read(target)

    def weight_files(self) -> list[str]:
        return self._model.weight_files()

    def keep_for(self, dependant: str) -> None:
        self._model.keep_for(dependant)
