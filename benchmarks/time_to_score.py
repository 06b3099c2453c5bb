"""Seconds to an R@1 of 0.53 on the emoji pairs: `siglip train` from cold, beside open_clip's own trainer, on a CPU.

python -m benchmarks.time_to_score FOLDER --peer-python PYTHON [--tune] [CONTESTANT ...]

Both read the same 32 px files, with the same towers, tokenizer and batch size. `--tune` holds 15% of the training pairs
out and prints the score on those for each rate and budget. Without it, each contestant runs at its chosen setting.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import print_table

BATCH, SEEDS = 128, (0, 1, 2)
_TOWER = {"embed_dim": 64, "depth": 2, "num_heads": 2, "img_size": 32, "patch_size": 8, "act_layer": "gelu_tanh"}
_PEER_MODEL = {
    "embed_dim": 64,
    "custom_text": True,
    "init_logit_bias": -10,
    "vision_cfg": {"image_size": 32, "timm_model_name": "vit_base_patch16_siglip_224", "timm_model_kwargs": _TOWER}
    | {"timm_pool": "map", "timm_proj": "none"},
    "text_cfg": {"context_length": 16, "vocab_size": 2048, "width": 64, "heads": 2, "layers": 2}
    | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "hf_tokenizer_name": "local"}
    | {"norm_kwargs": {"eps": 1e-6}, "act_kwargs": {"approximate": "tanh"}},
}


class Setting(NamedTuple):
    examples: int
    rate: float


PEERS = {"open_clip": ["--siglip"], "open_clip_infonce": []}
# Each one's best rate on the held-out pairs, and the budget at which the scores there point to 0.53 on the test pairs.
CHOSEN = {
    "ours": Setting(34_048, 0.01),
    "open_clip_infonce": Setting(62_208, 1e-3),
    "open_clip": Setting(100_224, 1e-3),
}


def write_data(folder: Path) -> None:
    from siglip_jax.data.images import Preprocessing, decode
    from siglip_jax.data.sources import open_source
    from siglip_jax.data.tokenizer import Tokenizer

    (folder / "images").mkdir(parents=True, exist_ok=True)
    tables: dict[str, list[tuple[str, str]]] = {"train": [], "test": []}
    for split, rows in tables.items():
        for number, record in enumerate(open_source(f"tfds:twemoji:{split}")):
            rows.append((str(folder / f"images/{split}-{number}.png"), record.captions[0]))
            decode(record.content(), then=Preprocessing(resolution=32).fit).save(rows[-1][0])
    tables["validation"] = [row for number, row in enumerate(tables["train"]) if number % 20 < 3]
    tables["rest"] = [row for number, row in enumerate(tables["train"]) if number % 20 >= 3]
    for split, rows in tables.items():
        with (folder / f"{split}.tsv").open("w", newline="") as file:
            csv.writer(file, delimiter="\t").writerows([("filepath", "title"), *rows])
    for split in ("train", "rest"):
        (model := folder / f"model-{split}").mkdir(exist_ok=True)
        tokenizer = Tokenizer.train([caption for _, caption in tables[split]], vocab_size=2048, length=16)
        tokenizer.definition.save(str(model / "tokenizer.json"))
        special = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "</s>"}
        (model / "tokenizer_config.json").write_text(json.dumps(special))
        pixels = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
        (model / "open_clip_config.json").write_text(json.dumps({"model_cfg": _PEER_MODEL, "preprocess_cfg": pixels}))


class Race(NamedTuple):
    folder: Path
    peer_python: str
    train: str
    test: str

    def run(self, contestant: str, setting: Setting, seed: int) -> tuple[float, float]:
        """Seconds from the command to its exit, with empty caches, and the score that it reports."""
        with tempfile.TemporaryDirectory() as work:
            ours = contestant == "ours"
            command = self._ours(setting, seed, work) if ours else self._peer(contestant, setting, seed, work)
            caches = {
                "JAX_PLATFORMS": "cpu",
                "XDG_CACHE_HOME": f"{work}/cache",
                "JAX_COMPILATION_CACHE_DIR": f"{work}/xla",
            }
            # Half of the peer's work is in its loader, so it is fastest with one core for that and one for the model.
            threads = {} if ours else {"OMP_NUM_THREADS": "1"}
            began = time.perf_counter()
            done = subprocess.run(
                command, env=os.environ | caches | threads, capture_output=True, text=True, check=False
            )
            seconds = time.perf_counter() - began
            if done.returncode:
                raise RuntimeError(done.stderr[-2000:])
            if ours:
                return seconds, json.loads(done.stdout)["text_to_image_recall@1"]
            results = json.loads(Path(work, "run/checkpoints/results.jsonl").read_text().splitlines()[-1])
            return seconds, results["text_to_image_R@1"]

    def _ours(self, setting: Setting, seed: int, work: str) -> list[str]:
        changes = {"data.train": self.folder / f"{self.train}.tsv", "data.eval": self.folder / f"{self.test}.tsv"}
        changes |= {"total_examples": setting.examples, "optimizer.learning_rate": setting.rate, "seed": seed}
        changes |= {"eval.every": None, "checkpoint_every": 10**6}
        flags = (f"--config.{field}={value}" for field, value in changes.items())
        return [sys.executable, "-m", "siglip_jax", "train", "emoji", f"--workdir={work}/run", "--json", *flags]

    def _peer(self, contestant: str, setting: Setting, seed: int, work: str) -> list[str]:
        steps = (len((self.folder / f"{self.train}.tsv").read_text().splitlines()) - 1) // BATCH
        epochs = round(setting.examples / BATCH / steps)
        options = {"train-data": self.folder / f"{self.train}.tsv", "val-data": self.folder / f"{self.test}.tsv"}
        options |= {"model": f"local-dir:{self.folder}/model-{self.train}", "logs": work, "name": "run", "seed": seed}
        options |= {"batch-size": BATCH, "epochs": epochs, "lr": setting.rate, "warmup": epochs * steps // 10}
        options |= {"wd": 0.1, "beta1": 0.9, "beta2": 0.95, "grad-clip-norm": 1, "precision": "fp32", "workers": 1}
        options |= {"val-frequency": epochs, "save-frequency": epochs, "aug-cfg": "scale=(1.0,1.0)"}
        flags = (f"--{name}={value}" for name, value in options.items())
        return [
            self.peer_python,
            "-m",
            "open_clip_train.main",
            "--device=cpu",
            "--persistent-workers",
            *flags,
            *PEERS[contestant],
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).absolute(), help="where the data is written")
    parser.add_argument("contestants", nargs="*")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--rates", type=float, nargs="+", default=(0.001, 0.003, 0.01, 0.03))
    parser.add_argument("--budgets", type=int, nargs="+", default=(25_600, 51_200, 102_400))
    args = parser.parse_intermixed_args()
    if not (args.folder / "model-rest/open_clip_config.json").exists():
        write_data(args.folder)
    if args.tune:
        race = Race(args.folder, args.peer_python, "rest", "validation")
        for name in args.contestants or ["ours", *PEERS]:
            for setting in (Setting(examples, rate) for examples in args.budgets for rate in args.rates):
                print(name, *setting, "{:.1f} s, R@1 {:.3f}".format(*race.run(name, setting, 0)), flush=True)
        return
    race, names = Race(args.folder, args.peer_python, "train", "test"), args.contestants or list(CHOSEN)
    rounds = [{name: race.run(name, CHOSEN[name], seed) for name in names} for seed in SEEDS]
    rows = []
    for name in names:
        seconds, scores = zip(*(own[name] for own in rounds), strict=True)
        examples, rate = CHOSEN[name]
        rows.append(
            [name, f"{examples:,}", rate, f"{statistics.fmean(scores):.3f}", f"{statistics.fmean(seconds):.1f}"]
        )
    print_table(["", "examples", "rate", "R@1", "seconds"], rows)


if __name__ == "__main__":
    main()
