"""Comparisons with `transformers`, from raw pictures and raw text."""

import json

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import siglip_jax
from siglip_jax.models.fusion.visual_bert import Regions
from siglip_jax.sharding import make_mesh
from tests.fusion import checkpoints
from tests.fusion.checkpoints import PICTURES, TEXTS

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
REGIONS = [np.random.default_rng(count).normal(size=(count, 10)).astype(np.float32) for count in (5, 2, 9)]
PADDED = {"padding": True, "truncation": True, "return_tensors": "pt"}


def load(folder, devices=1):
    return siglip_jax.load(folder, batch_size=2, mesh=make_mesh(devices=jax.devices()[:devices]))


def assert_close(ours, theirs):
    assert np.ptp(np.asarray(theirs)) > 0.01
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def for_all_pairs(processor, run):
    return np.stack([run(processor(images=[picture] * len(TEXTS), text=TEXTS, **PADDED)) for picture in PICTURES])


@pytest.fixture(scope="module")
def retrieval(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blip")
    return folder, *checkpoints.blip(folder, "BlipForImageTextRetrieval")


def test_blip_gives_the_same_cosines_and_probabilities_of_a_match(retrieval):
    folder, theirs, processor = retrieval
    ours = load(folder, devices=2)
    cosines = theirs(**processor(images=PICTURES, text=TEXTS, **PADDED), use_itm_head=False).itm_score
    assert_close(ours.encode_images(PICTURES) @ ours.encode_texts(TEXTS).T, cosines)
    images, texts, _ = jax.jit(ours.module.apply)(
        {"params": ours.params}, ours.preprocess(PICTURES), ours.tokenize(TEXTS)
    )
    assert_close(images @ texts.T, cosines)
    logits = for_all_pairs(processor, lambda inputs: theirs(**inputs).itm_score)
    assert_close(ours.match_logits(PICTURES, TEXTS), logits[..., 1] - logits[..., 0])
    assert_close(ours.match(PICTURES, TEXTS), softmax(logits, axis=-1)[..., 1])


@pytest.mark.parametrize("tied", [True, False])
def test_blip_writes_the_same_captions(tmp_path, tied):
    theirs, processor = checkpoints.blip(tmp_path, "BlipForConditionalGeneration", tie_word_embeddings=tied)
    # So that some captions end by themselves.
    theirs.text_decoder.cls.predictions.decoder.bias[checkpoints.VOCABULARY["[SEP]"]] += 1.0
    theirs.save_pretrained(tmp_path)
    ours, inputs = load(tmp_path), processor(images=PICTURES, text=["a red dot"] * 3, **PADDED)
    logits = jax.jit(ours.module.apply)({"params": ours.params}, ours.preprocess(PICTURES), inputs.input_ids.numpy())
    assert_close(logits, theirs(**inputs).logits)
    pictures, prompts = PICTURES * 2, [None, "a photo of", "The cats", "dog", None, "what is it?"]
    answers = ours.generate_batch([[picture] for picture in pictures], prompts, max_new_tokens=9)
    for picture, prompt, (answer,) in zip(pictures, prompts, answers, strict=True):
        (ids,) = theirs.generate(**processor(images=picture, text=prompt, return_tensors="pt"), max_new_tokens=9)
        assert answer.ids == ids[answer.prompt_tokens :].tolist()
        assert answer.text == processor.decode(ids[1:], skip_special_tokens=True)
        assert answer.finished == (ids[-1] == checkpoints.VOCABULARY["[SEP]"])
    assert len({tuple(answer.ids) for (answer,) in answers}) > 3


def test_vilt_matches_pictures_of_any_shape(tmp_path):
    theirs, processor = checkpoints.vilt(tmp_path, "ViltForImageAndTextRetrieval")
    logits = for_all_pairs(processor, lambda inputs: theirs(**inputs).logits)
    ours = load(tmp_path)
    assert_close(ours.logits(PICTURES, TEXTS), logits)
    assert_close(ours.match(PICTURES, TEXTS), expit(logits[..., 0]))
    for size in ((640, 480), (333, 500), (1000, 333), (31, 29), (90, 300), (81, 48)):
        picture = PICTURES[0].resize(size)
        expected = processor.image_processor(picture).pixel_values[0].shape[1:]
        assert tuple(8 * ours.preprocess(picture).grid[0]) == expected


def test_vilt_answers_questions(tmp_path):
    theirs, processor = checkpoints.vilt(tmp_path / "vqa", "ViltForQuestionAnswering")
    logits = theirs(**processor(images=PICTURES, text=TEXTS[:3], **PADDED)).logits.numpy()
    ours = load(load(tmp_path / "vqa").save(tmp_path / "saved"))
    for choices, expected in zip(ours.answer(PICTURES, TEXTS[:3]), logits, strict=True):
        assert [choice.text for choice in choices] == [theirs.config.id2label[n] for n in np.argsort(-expected)]
        assert_close([choice.logit for choice in choices], np.sort(expected)[::-1])
        assert_close([choice.probability for choice in choices], expit(np.sort(expected)[::-1]))
    assert ours.generate(PICTURES[1], TEXTS[1])[0].text == theirs.config.id2label[logits[1].argmax()]
    with pytest.raises(siglip_jax.UserError, match="a head for answering questions, and none for matching"):
        ours.match(PICTURES, TEXTS)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("VisualBertForPreTraining", "seq_relationship_logits"),
        ("VisualBertForQuestionAnswering", "logits"),
        ("VisualBertForVisualReasoning", "logits"),
        ("VisualBertModel", "pooler_output"),
    ],
)
def test_visual_bert_reads_any_number_of_regions(tmp_path, name, output):
    theirs, tokenizer = checkpoints.visual_bert(tmp_path, name)
    ours, inputs = load(tmp_path), tokenizer(TEXTS[:2], **PADDED)
    expected = [theirs(**inputs, visual_embeds=torch.tensor(own).expand(2, -1, -1))[output] for own in REGIONS[:2]]
    assert_close(ours.logits(REGIONS[:2], TEXTS[:2]), np.stack(expected))
    if name == "VisualBertForPreTraining":
        assert_close(ours.match(REGIONS[:2], TEXTS[:2]), softmax(np.stack(expected), axis=-1)[..., 0])
        features, words = np.stack([REGIONS[1], -REGIONS[1]]), np.array([[[1, 3], [2, -1]], [[-1, -1], [0, 1]]])
        aligned = theirs(**inputs, visual_embeds=torch.tensor(features), image_text_alignment=torch.tensor(words))
        regions = Regions(features, np.ones((2, 2), bool), words)
        assert_close(
            jax.jit(ours.module.apply)({"params": ours.params}, regions, ours.tokenize(TEXTS[:2])), aligned[output]
        )
        with pytest.raises(siglip_jax.UserError, match=r"no pictures.*\(regions, 10\)"):
            ours.match(PICTURES, TEXTS)


def test_another_head_is_refused_by_its_name(retrieval, tmp_path):
    config = json.loads((retrieval[0] / "config.json").read_text()) | {"architectures": ["BlipForQuestionAnswering"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        siglip_jax.UserError, match=r"is a BlipForQuestionAnswering\. Supported of its kind: BlipForImage"
    ):
        siglip_jax.load(tmp_path)
