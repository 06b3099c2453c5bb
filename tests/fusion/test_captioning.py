import jax
import numpy as np
import pytest

from siglip_jax import UserError
from tests.fusion.checkpoints import PICTURES, VOCABULARY


def test_each_greedy_token_is_the_likeliest_after_all_before_it(captioner):
    prompts = [None, "a photo of", "dog " * 35]
    answers = captioner.generate_batch(PICTURES, prompts, max_new_tokens=6)
    ids = np.zeros((3, 40), np.int32)
    for row, prompt, (answer,) in zip(ids, prompts, answers, strict=True):
        tokens = [VOCABULARY[word] for word in ("[DEC]", *(prompt or "").split())] + answer.ids
        row[: len(tokens)] = tokens
        assert answer.text.startswith((prompt or "").strip())
    best = jax.jit(captioner.module.apply)({"params": captioner.params}, captioner.preprocess(PICTURES), ids).argmax(-1)
    for row, (answer,) in zip(np.asarray(best), answers, strict=True):
        assert answer.ids == row[answer.prompt_tokens - 1 :][: len(answer.ids)].tolist()
    # The last is cut off by the model's 40 positions.
    assert [len(answer.ids) for (answer,) in answers] == [6, 6, 4]


def test_samples_depend_on_the_seed_and_not_on_the_batch(captioner):
    options = {"temperature": 2.0, "samples": 3, "max_new_tokens": 12}
    together = captioner.generate_batch(PICTURES, "a", seed=5, **options)
    assert together[2] == captioner.generate(PICTURES[2], "a", seed=7, **options)
    assert len({tuple(answer.ids) for own in together for answer in own}) == 9
    ended = [answer for own in together for answer in own if answer.finished]
    assert ended and all(answer.ids.index(VOCABULARY["[SEP]"]) == len(answer.ids) - 1 for answer in ended)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (PICTURES, {}, "one image at a time, and was given 3"),
        (PICTURES[0], {"prompt": "dog " * 50}, "too long"),
        (PICTURES[0], {"prompt": [{"role": "user", "content": "a"}]}, "holds no conversation"),
        (PICTURES[0], {"crops": True}, "no crops"),
    ],
)
def test_what_blip_cannot_read_is_refused(captioner, images, options, message):
    with pytest.raises(UserError, match=message):
        captioner.generate(images, **options)
