"""A run's first weights: random, or from `init_from`. Either way they are made already sharded."""

import numpy as np
from jax.sharding import Mesh

from siglip_jax import cluster, sharding, trees
from siglip_jax.config.schema import TrainConfig
from siglip_jax.models.architecture import ImageTower
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.models.positions import resize_grid
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.tasks.blueprint import inherited_towers
from siglip_jax.trees import Tree


def initial_params(config: TrainConfig, encoder: DualEncoder, start: StoredModel | None, mesh: Mesh) -> Tree:
    architecture = encoder.architecture
    target, loaded = sharding.abstract_state(encoder.shapes(), mesh), {}
    if start:
        parts = set(inherited_towers(config, start, list(architecture.towers)))
        # The temperature and bias belong to a pair of towers. A bias that the start lacks takes the configured one.
        if parts == start.description.architecture.towers.keys() == architecture.towers.keys():
            parts |= {"log_scale", "bias"} & start.shapes.keys() & target.keys()
            has_same = architecture.captioner and architecture.captioner == start.description.architecture.captioner
            parts |= {"captioner"} if has_same else set()
        loaded = start.read(sharding.abstract_state({part: start.shapes[part] for part in parts}, mesh))
        if "image" in parts and architecture.image:
            loaded["image"] |= resized_positions(start, architecture.image, target["image"])
    fresh = {part: shapes for part, shapes in target.items() if part not in loaded}
    return loaded | encoder.draw_params(config.seed, fresh)


def resized_positions(start: StoredModel, new: ImageTower, target: Tree) -> Tree:
    """The entry that replaces the positions of `start`'s image tower, if `new` has another grid."""
    old = start.description.architecture.image
    if not old or old.grid == new.grid:
        return {}
    table = start.read_to_host(trees.select(start.shapes, "image/positions".__eq__))["image"]["positions"]
    class_token, grid = table[: -(old.grid**2)], table[-(old.grid**2) :].reshape(old.grid, old.grid, -1)
    table = np.concatenate([class_token, resize_grid(grid, new.grid, new.grid).reshape(new.grid**2, -1)])
    return {"positions": cluster.from_whole(table, target["positions"].sharding)}
