import shutil

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import siglip_jax
from siglip_jax.data.sources import open_source
from siglip_jax.data.teacher import StoredEmbeddings
from siglip_jax.losses import distillation_loss
from tests import dense
from tests.losses.test_losses import mesh_of, pairs, unit
from tests.samples import read_jsonl, write_table


@settings(max_examples=5)
@given(
    devices=st.sampled_from([3, 1, 8]),
    rows=st.integers(7, 30),
    tile_size=st.integers(3, 24),
    scale=st.sampled_from([10.0, 117.0]),
    seed=st.integers(0, 99),
)
def test_the_divergence_and_its_gradients_equal_the_dense_ones(devices, rows, tile_size, scale, seed):
    student = (*pairs(devices * rows, seed), 14.0)
    teacher = (*(unit(side[:, :10]) for side in pairs(devices * rows, seed + 1, noise=0.5)), scale)

    def loss(student, teacher):
        return distillation_loss(*student, *teacher, mesh_of(devices), tile_size=tile_size)

    value, (gradients, to_teacher) = jax.jit(jax.value_and_grad(loss, (0, 1)))(student, teacher)
    dense_value, dense_gradients = dense.distillation(*student, *teacher)
    for ours, theirs in zip((value, *gradients), (dense_value, *dense_gradients), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)
    assert not any(np.any(own) for own in to_teacher)


@pytest.fixture(scope="module")
def whole(pairs, model, tmp_path_factory):
    """A data set that is one batch, with the teacher's embeddings of it."""
    rows = read_jsonl(pairs / "train.jsonl")[::4]
    images, captions = [str(pairs / row["image"]) for row in rows], [row["caption"] for row in rows]
    table = write_table(tmp_path_factory.mktemp("whole") / "pairs.jsonl", image=images, caption=captions)
    return table, images, captions, model.encode_images(images), model.encode_texts(captions)


def first_step(tiny, whole, folder, changes):
    """The first row of the log, and the student's embeddings. At rate 0 they are those that the step saw."""
    table, images, captions, *_ = whole
    student = {"model.image.resolution": 24, "model.text.length": 6, "model.text.vocab_size": 270}
    size = {"data.train": str(table), "data.eval": None, "batch_size": len(images), "total_examples": len(images)}
    siglip_jax.train("emoji", folder, tiny | student | size | {"optimizer.learning_rate": 0} | changes)
    model = siglip_jax.load(folder)
    return read_jsonl(folder / "metrics.jsonl")[0], model.encode_images(images), model.encode_texts(captions)


@pytest.mark.slow
def test_a_live_teacher_reads_its_own_pixels_and_tokens_in_any_layout(tiny, whole, trained, model, tmp_path):
    changes = {"distill.teacher": str(trained), "distill.weight": 2, "distill.feature_weight": 3}
    row, images, texts = first_step(tiny, whole, tmp_path / "one", changes)
    assert row["distill"] == pytest.approx(dense.distillation(images, texts, 10, *whole[3:], model.scale)[0], rel=1e-4)
    cosines = np.sum(images * whole[3], axis=1), np.sum(texts * whole[4], axis=1)
    assert row["distill_features"] == pytest.approx(1 - np.mean(cosines), rel=1e-4)
    assert row["loss"] == pytest.approx(row["sigmoid"] + 2 * row["distill"] + 3 * row["distill_features"], rel=1e-5)
    layout = {"microbatch_size": 1, "mesh.fsdp": 2, "compute.feed": "microbatch"}
    other, *_ = first_step(tiny, whole, tmp_path / "other", changes | layout)
    assert (other["loss"], other["grad_norm"]) == pytest.approx((row["loss"], row["grad_norm"]), rel=1e-4)


@pytest.mark.slow
def test_stored_embeddings_are_found_by_checksum_and_a_resume_notices_others(tiny, whole, model, tmp_path):
    siglip_jax.embed(model, whole[0], stored := tmp_path / "teacher.parquet")
    row, images, texts = first_step(tiny, whole, tmp_path / "run", {"distill.embeddings": str(stored)})
    # With no text embeddings, each picture's stands for its caption.
    assert row["distill"] == pytest.approx(dense.distillation(images, texts, 10, whole[3], whole[3], 20)[0], rel=1e-4)
    shutil.move(stored, moved := tmp_path / "moved.parquet")
    siglip_jax.resume(tmp_path / "run", {"distill.embeddings": str(moved)})
    table = pq.read_table(moved)
    pq.write_table(table.set_column(1, "embedding", table["embedding"][::-1]), moved)
    with pytest.raises(siglip_jax.UserError, match="contents"):
        siglip_jax.resume(tmp_path / "run")


@pytest.mark.slow
def test_a_table_of_both_sides_is_found_by_name_and_caption(tiny, whole, tmp_path):
    _, images, captions, taught_images, taught_texts = whole
    columns = {"image": [f"elsewhere/{name.rpartition('/')[2]}" for name in images], "embedding": list(taught_images)}
    columns |= {"caption": [[own] for own in captions], "caption_embeddings": [[own] for own in taught_texts]}
    pq.write_table(pa.table(columns)[::-1], stored := tmp_path / "teacher.parquet")
    changes = {"distill.embeddings": str(stored), "distill.teacher_scale": 50, "data.workers": 1}
    row, *student = first_step(tiny, whole, tmp_path / "run", changes)
    assert row["distill"] == pytest.approx(dense.distillation(*student, 10, *whole[3:], 50)[0], rel=1e-4)


def test_embed_stores_each_captions_embedding_and_keeps_doing_so(pairs, trained, model, siglip, tmp_path):
    out = tmp_path / "e.parquet"
    for flags in (["--captions"], []):
        assert siglip("embed", trained, pairs / "test.jsonl", "--out", out, *flags)[0] == 0
        stored = StoredEmbeddings(open_source(out))
        for record in list(open_source(pairs / "test.jsonl"))[::5]:
            found = stored(record, caption := record.captions[-1])
            np.testing.assert_allclose(found["teacher_text"], model.encode_texts(caption)[0], atol=1e-5)


def test_a_teacher_that_cannot_teach_this_run_is_refused(tiny, trained, tmp_path):
    other = write_table(tmp_path / "other.parquet", image=["a.png", "b.png"], embedding=[[1.0, 0.0], [0.0, 1.0]])
    for config, changes, message in (
        ("emoji", {"distill.embeddings": str(other)}, "must be of the training data"),
        ("emoji", {"distill.embeddings": tiny["data.train"]}, "holds no embeddings"),
        ("emoji", {"distill.embeddings": str(other), "distill.feature_weight": 1}, "model.embed_dim=2"),
        ("emoji", {"distill.embeddings": str(other), "distill.teacher": str(trained)}, "of length 2"),
        ("emoji", {"task": "simclr", "distill.teacher": str(trained)}, "does not read distill"),
    ):
        with pytest.raises(siglip_jax.UserError, match=message):
            siglip_jax.train(config, tmp_path / "run", tiny | changes)
