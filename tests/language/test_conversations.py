import json

import numpy as np
import pytest

from siglip_jax import UserError, markdown
from siglip_jax.config.schema import DataConfig
from siglip_jax.data.chat import BARE_TEMPLATE, CAPTION_TEMPLATE, PALIGEMMA_TEMPLATE
from siglip_jax.data.conversation_rows import ConversationEncoder, Sizes
from siglip_jax.data.conversations import read_example
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.sources import open_source
from siglip_jax.data.sources.python_rows import PythonRows
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.data.views import Cropping
from tests.language.checkpoints import CHAT_TEMPLATE, said
from tests.language.test_prompts import ONE_VIEW, chat, spelt
from tests.samples import numbered_image, write_jsonl, write_pictures

TWO_TURNS = said("<image>\nred?", "7 </s>", "and?", "red dot")
NO_STOPS = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"


@pytest.mark.parametrize(
    ("template", "text", "lead"),
    [
        (CHAT_TEMPLATE, "<s>user: ##red?</s>assistant: 7 </s></s>user: and?</s>assistant: red dot", " "),
        (NO_STOPS, "<s>user: ##red? assistant: 7 </s> user: and? assistant: red dot", " "),
        (CAPTION_TEMPLATE, "<s>##red?\n7 </s></s>and?\nred dot", ""),
        ("{{ bos_token }}{{ messages[0].content }}{{ '\\n' }}", "<s>##red?\n7 </s></s>and?\nred dot", ""),
        (PALIGEMMA_TEMPLATE, "##<s>red?\n7 </s></s>and?\nred dot", ""),
    ],
    ids=["chat", "no stops", "caption", "stored caption", "paligemma"],
)
def test_the_answers_alone_are_taught_and_each_follows_the_prompt_that_generation_gives(template, text, lead):
    own = chat(template, style="paligemma" if template == PALIGEMMA_TEMPLATE else "plain")
    sequence, targets = own.sequence(read_example(TWO_TURNS, 1), [ONE_VIEW], 2)
    assert spelt(sequence.ids) == text
    assert spelt(targets[targets >= 0]) == f"{lead}7 </s></s>{lead}red dot</s>"
    assert np.sum(targets == 2) == 2  # What an answer spells is not the stop token.
    prompts = [own.prompt(TWO_TURNS[:end], [ONE_VIEW], 2) for end in (1, 3)]
    for prompt in prompts:
        np.testing.assert_array_equal(prompt.ids, sequence.ids[: len(prompt.ids)])
        assert targets[len(prompt.ids) - 2] < 0 < targets[len(prompt.ids) - 1] == sequence.ids[len(prompt.ids)]
        assert prompt.prefix == sequence.prefix == len(prompts[0].ids)


@pytest.mark.parametrize(
    ("question", "images", "pieces"),
    [
        *((text, 1, ("", "red?")) for text in ("<image>\nred?", "red?\n<image>", "<image>\r\nred?\r\n", "red?")),
        ([{"type": "text", "text": "red?"}, {"type": "image"}], 1, ("red?", "")),
        ("<image>\n<image>\nred?", 2, ("", "", "red?")),
        ("is <image> like <image>", 2, ("is ", " like ", "")),
        ("what is <image> in SVG?", 0, ("what is <image> in SVG?",)),
    ],
)
def test_where_a_question_has_its_pictures(question, images, pieces):
    assert read_example(said(question, "a"), images) == (("user", pieces), ("assistant", ("a",)))


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (CHAT_TEMPLATE, said("a", "b"), "must end with a turn of the user's"),
        (CHAT_TEMPLATE, said("<image>\na"), "1 <image> mark"),
        (CHAT_TEMPLATE, [{"role": "tool", "content": "a"}], "Turn 1 is from 'tool'"),
        (CHAT_TEMPLATE, [{"role": "user", "content": [{"type": "video"}]}], "neither text nor an image"),
        (CHAT_TEMPLATE, ["a"], "needs `from` and `value`"),
        (CHAT_TEMPLATE, [], "a string or a list of messages"),
        (BARE_TEMPLATE, said("a", "b", "c"), "only one question"),
        (BARE_TEMPLATE, [{"role": "system", "content": "a"}, *said("b")], "only one question"),
    ],
)
def test_a_conversation_that_cannot_be_answered_is_refused(template, messages, message):
    with pytest.raises(UserError, match=message):
        chat(template).prompt(messages, [], 1)


def test_a_row_that_is_cut_does_not_teach_a_stop():
    encoder = ConversationEncoder(chat(CAPTION_TEMPLATE), Preprocessing(resolution=8), Cropping(), 1, crops=False)
    turns = read_example(said("x", "red red red red"), 1)
    assert encoder.measure(turns) == (8, 5, 1)
    whole, cut = (encoder.row("a", turns, [ONE_VIEW], Sizes(length, 6, 1)) for length in (9, 6))
    assert (spelt(whole["answers"]), spelt(cut["answers"])) == ("red red red red</s>#", "red red red###")
    assert cut["answer_positions"][:3].tolist() == [3, 4, 5]
    with pytest.raises(UserError, match="a: has no answer within the 3 tokens"):
        encoder.row("a", turns, [ONE_VIEW], Sizes(3, 6, 1))


ROWS = [
    {"id": 1, "conversations": [{"from": "gpt", "value": "hello"}, *said("2 + 2?", 4, "thanks")]},
    {"id": 2, "image": "coco\\0.png", "conversations": said("<image>\nwhat?", "a\xa0dot")},
    {"images": ["coco/0.png", "coco/1.png"], "messages": [{"role": "user", "content": "which?"}, *said("", "1")[1:]]},
    {"image": "coco/1.png", "question": "how many?", "answer": 3},
    {"image": None, "conversations": said("<image>\nwhat?", "a dot")},
    {"image": "coco/1.png", "conversations": said("what?")},
    {"video": "a.mp4", "conversations": said("what?", "a film")},
]


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl", ""])
def test_a_file_is_read_with_the_oddities_of_llavas_own(tmp_path, name):
    write_pictures(tmp_path / "images", ["coco/0.png", "coco/1.png"])
    if name == "rows.jsonl":
        write_jsonl(tmp_path / name, ROWS)
    else:
        (tmp_path / "rows.json").write_text(json.dumps(ROWS, indent=1), "utf-8-sig", newline="\r\n")
    records, pictures = list(open_source(tmp_path / name)), [numbered_image(0), numbered_image(1)]
    assert [(own.pictures(), [turn.pieces for turn in own.turns]) for own in records[:4]] == [
        ([], [("2 + 2?",), ("4",)]),
        (pictures[:1], [("", "what?"), ("a dot",)]),
        (pictures, [("", "", "which?"), ("1",)]),
        (pictures[1:], [("", "how many?"), ("3",)]),
    ]
    for record, problem in zip(records[4:], ("for 0 image(s)", "has no answer", "has a video"), strict=True):
        assert problem in record.problem
        assert record.name.startswith("rows.json")


def test_rows_from_python_are_read_as_those_of_a_file():
    rows = PythonRows([ROWS[0], {"image": numbered_image(0), "conversations": TWO_TURNS}])
    assert (rows[0].pictures(), rows[1].pictures()) == ([], [numbered_image(0)])
    assert [turn.pieces[-1] for turn in rows[1].turns] == ["red?", "7 </s>", "and?", "red dot"]


def test_a_file_with_captions_is_still_read_for_them_and_splits_are_kept_apart(tmp_path):
    rows = [ROWS[3] | {"split": "train"}, ROWS[3] | {"split": "test", "answer": "many"}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert [record.turns[1].pieces for record in open_source(f"{path}#split=test")] == [("many",)]
    assert [(own.captions, own.turns) for own in open_source(f"{path}#caption=answer,split=all")] == [
        (("3", "many"), ())
    ]
    with pytest.raises(UserError, match="finetune_vlm"):
        TrainingSet(DataConfig(train=f"{path}#split=train")).require_captions()


def test_the_conversations_about_a_picture_are_held_out_together_and_text_only_ones_each_alone(tmp_path):
    write_pictures(tmp_path, [f"{n}.png" for n in range(20)])
    rows = [{"image": f"{n % 20}.png", "conversations": said(f"{n}?", "a")} for n in range(60)]
    rows += [{"conversations": said(f"{n}?", "a")} for n in range(20)]
    data = TrainingSet(DataConfig(train=str(write_jsonl(tmp_path / "a.jsonl", rows)), holdout=0.3))
    kept, held = ({record.image for record in side} for side in (data.parts[0].source, data.held_out))
    assert kept & held == {b""}
    assert len(held) > 2


def test_text_in_a_markdown_table_stays_text():
    assert markdown.table(["a"], [["[x](y) <b>|\n`"]]).splitlines()[2:] == [r"| \[x\](y) \<b\>\| \` |"]
