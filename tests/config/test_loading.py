import pytest

from siglip_jax import UserError
from siglip_jax.config.loading import field_value, resolve


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("total_examples", "1e6", 1_000_000),
        ("total_examples", "1_000", 1000),
        ("loss.mask_duplicates", "false", False),
        ("loss.initial_bias", "-3", -3.0),
        ("loss.initial_bias", "prior", "prior"),
        ("model.text.projector", "none", "none"),
        ("model.text.projector", "None", None),
        ("data.eval", "", None),
        ("data.train", "2024", "2024"),
        ("data.lanes", "8", 8),
        ("freeze.patterns", "image/.*", ("image/.*",)),
        ("eval.prompts", "['a {}', 'the {}']", ("a {}", "the {}")),
        ("optimizer.lr_multipliers", "[('image/.*', 0.1)]", (("image/.*", 0.1),)),
        ("eval.sets.pets", "pets/val", "pets/val"),
        ("sweep.axes.batch_size", "8,16", (8, 16)),
        ("sweep.axes.loss.name", "sigmoid,infonce", ["sigmoid", "infonce"]),
    ],
)
def test_an_override_is_read_as_its_fields_type(field, text, value):
    assert field_value(resolve("emoji", {field: text}), field) == value


def test_a_users_file_may_build_on_a_named_config_but_not_misspell_a_field(tmp_path):
    source = "import siglip_jax\ndef get_config():\n"
    source += "    c = siglip_jax.load_config('emoji')\n    c.loss.{} = 'infonce'\n    return c\n"
    (path := tmp_path / "mine.py").write_text(source.format("name"))
    assert (resolve(path).loss.name, resolve(path).model.size) == ("infonce", "mini")
    path.write_text(source.format("nmae"))
    with pytest.raises(UserError, match=r"Did you mean loss\.name"):
        resolve(path)


def test_an_unknown_config_is_refused():
    with pytest.raises(UserError, match="Did you mean emoji"):
        resolve("emojis")


def test_the_rate_of_a_fine_tune_follows_what_it_trains():
    changes = {}, {"lora.rank": "None"}, {"optimizer.learning_rate": "3e-4"}
    assert [resolve("finetune", own).optimizer.learning_rate for own in changes] == [5e-4, 1e-5, 3e-4]


def test_a_split_is_held_out_only_where_none_is_given():
    assert resolve("finetune").data.holdout == 0.1
    assert resolve("finetune", {"data.eval": "test.csv"}).data.holdout == 0
    assert resolve("batch_size_siglit", {"data.eval": "test.parquet"}).data.holdout == 0.1


@pytest.mark.parametrize("text", ["a.py:x,b:y", "[a.py:x, b:y]", "['a.py:x', 'b:y']"])
def test_several_terms_can_be_named_in_one_flag(text):
    assert resolve({}, {"terms": text}).terms == ("a.py:x", "b:y")
