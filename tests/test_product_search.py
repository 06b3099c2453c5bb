import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.samples import read_jsonl

PAGE = (Path(__file__).parents[1] / "docs/product-search.md").read_text()
RELEASED = "google/siglip-base-patch16-224"


@pytest.mark.slow
def test_the_page_runs_with_a_small_model_in_place_of_the_released_one(trained, pairs, siglip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pairs / "images", "images")
    rows = [
        f"{row['image']},{row['caption']},{number // 2}"
        for number, row in enumerate(read_jsonl(pairs / "train.jsonl")[::2])
    ]
    Path("products.csv").write_text("\n".join(["image,caption,group", *rows]))
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        arguments = shlex.split(line.replace(RELEASED, str(trained)))[1:]
        status, _, error = siglip(*arguments, *[f"--config.init_from={trained}"] * (arguments[0] == "train"))
        assert status == 0, (line, error)
    made = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0].replace("red sneakers", "red left"), made)
    assert "red-left" in made["hits"][0].image
