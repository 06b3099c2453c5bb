"""Vision-language models against `transformers`, from raw pictures and raw text."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import siglip_jax
from siglip_jax import trees
from siglip_jax.data.conversations import read_example, read_turns
from siglip_jax.data.images import decode
from siglip_jax.data.records import Record
from siglip_jax.data.sources import open_source
from siglip_jax.inference.vlm import Sampling
from siglip_jax.models import Compute
from siglip_jax.models.language.architecture import Resampler
from siglip_jax.models.language.flamingo import GatedLayer, PerceiverResampler
from siglip_jax.models.language.vlm import Vlm
from siglip_jax.sharding import make_mesh
from siglip_jax.storage.huggingface.decoders import read_decoder
from siglip_jax.storage.huggingface.vlm import read_architecture
from siglip_jax.storage.models import open_model
from tests.language.checkpoints import said, word_tokenizer

pytestmark = pytest.mark.parity

DOCS = Path(__file__).parents[2] / "docs"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDE, SQUARE, TALL = (
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)).resize(
        size, Image.Resampling.BICUBIC
    )
    for seed, size in enumerate(((1000, 400), (90, 80), (61, 147)))
)
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
TOWER |= {"image_size": 32, "patch_size": 8}
DECODER = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER |= {"num_key_value_heads": 2, "vocab_size": 400, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% generation %}{{ message.role | upper }}: {% endgeneration %}
    {% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text | trim }}{% endfor %}
{% endfor %}
{% if add_generation_prompt %}ANSWER:{% endif %}"""


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def load(model):
    return siglip_jax.load(model, mesh=make_mesh(devices=jax.devices()[:1]), batch_size=1)


def shaken(torch, module):
    """Norms and gates that are not at their start, so that a misplaced one shows."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module.eval()


def their_inputs(processor, requests, **options):
    def content(images, text):
        pieces = text.split("<image>") if "<image>" in text else [""] * len(images) + [text]
        parts = [{"type": "text", "text": pieces[0]}]
        for image, piece in zip(images, pieces[1:], strict=True):
            parts += [{"type": "image", "image": image}, {"type": "text", "text": piece}]
        return [part for part in parts if part.get("text") != ""]

    return processor.apply_chat_template(
        [[{"role": "user", "content": content(*request)}] for request in requests],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, **options},
    )


def assert_same_model(model, processor, folder, image_id, **options):
    """Two prompts of different lengths in one batch, the first with two images and longer than any window."""
    requests = [([WIDE, TALL], "Is <image> the red dot of <image>, on top?"), ([SQUARE], "Describe this image.")]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    ours, inputs = load(folder), their_inputs(processor, requests, **options)
    prompts = [ours.prepare(*request) for request in requests]
    for prompt, found, ids, expected, kept in zip(
        prompts,
        ours.logits(prompts),
        inputs["input_ids"],
        model(**inputs).logits,
        inputs["attention_mask"].bool(),
        strict=True,
    ):
        np.testing.assert_array_equal(np.where(prompt.ids < 0, image_id, prompt.ids), ids[kept])
        np.testing.assert_allclose(found, expected[kept], atol=1e-4, rtol=0)
    assert len(prompts[0].ids) > len(prompts[1].ids)
    alone = their_inputs(processor, requests[:1], **options)
    expected = model.generate(**alone, max_new_tokens=12, do_sample=False)[0, len(prompts[0].ids) :]
    assert ours.generate(*requests[0], max_new_tokens=12)[0].ids == expected.tolist()
    return prompts


def fast_tokenizer(transformers, *controls, **named):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(*controls, *named.values()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        padding_side="left",
        extra_special_tokens=named,
    )


def test_gemma3(transformers, torch, tmp_path):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
    text = DECODER | {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 7, "rope_parameters": rope}
    config = transformers.Gemma3Config(
        text_config=text | {"layer_types": ["sliding_attention", "full_attention"]},
        vision_config=TOWER | {"vision_use_head": False, "image_size": 48},
        mm_tokens_per_image=9,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}),
        fast_tokenizer(transformers, **named),
        TEMPLATE.replace("IMAGE", "<start_of_image>"),
        image_seq_length=9,
    )
    model = shaken(torch, transformers.Gemma3ForConditionalGeneration(config))
    prompts = assert_same_model(model, processor, tmp_path, 5, do_pan_and_scan=True)
    assert list(map(len, prompts[0].images)) == [4, 1]


LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("tower", "strategy", "layer", "text"),
    [
        ("clip", "default", -2, {"model_type": "llama", "rope_parameters": LLAMA3}),
        ("clip", "full", 1, {"model_type": "mistral", "sliding_window": 9}),
        ("siglip", "full", -1, {"model_type": "qwen2", "tie_word_embeddings": True}),
    ],
)
def test_llava(transformers, torch, tmp_path, tower, strategy, layer, text):
    config = transformers.LlavaConfig(
        vision_config=TOWER | {"model_type": f"{tower}_vision_model"},
        text_config=DECODER | text,
        image_token_index=3,
        vision_feature_select_strategy=strategy,
        vision_feature_layer=layer,
    )
    square = {"height": 32, "width": 32}
    pixels = transformers.LlavaImageProcessorPil(size={"shortest_edge": 32}, crop_size=square, do_pad=layer == 1)
    processor = transformers.LlavaProcessor(
        pixels if tower == "clip" else transformers.SiglipImageProcessorPil(size=square),
        fast_tokenizer(transformers, image_token="<image>"),
        patch_size=8,
        vision_feature_select_strategy=strategy,
        chat_template=TEMPLATE.replace("IMAGE", "<image>").replace("{{ bos_token }}", ""),
        num_additional_image_tokens=int(tower == "clip"),
    )
    assert_same_model(shaken(torch, transformers.LlavaForConditionalGeneration(config)), processor, tmp_path, 3)


@pytest.mark.parametrize(
    "text",
    [
        {"model_type": "gemma", "num_key_value_heads": 1, "hidden_act": "gelu"},
        {"model_type": "gemma2", "query_pre_attn_scalar": 6, "sliding_window": 7}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ],
    ids=["1", "2"],
)
def test_paligemma(transformers, torch, tmp_path, text):
    pixels = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    pixels.image_seq_length = 16
    processor = transformers.PaliGemmaProcessor(pixels, fast_tokenizer(transformers, image_token="<image>"))
    config = transformers.PaliGemmaConfig(
        vision_config=TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=DECODER | {"head_dim": 16, "vocab_size": len(processor.tokenizer)} | text,
        image_token_index=3,
        projection_dim=48,
    )
    # Its other attention functions leave the cap out.
    config._attn_implementation = "eager"
    model = shaken(torch, transformers.PaliGemmaForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    ours, expected_ids = load(tmp_path), []
    requests = [([WIDE, TALL], "detect red dot", "<loc0012><loc0900> red dot"), ([SQUARE], "caption en", "top left")]
    for images, question, answer in requests:
        asked = {"images": [images], "text": "<image>" * len(images) + question, "return_tensors": "pt"}
        turns = read_example(said(question, answer), len(images))
        prompt, targets = ours.chat.sequence(turns, [ours.views(image) for image in images], 16)
        inputs = processor(**asked, suffix=answer)
        np.testing.assert_array_equal(np.where(prompt.ids < 0, 3, prompt.ids), inputs["input_ids"][0, :-1])
        np.testing.assert_array_equal(np.where(targets < 0, -100, targets), inputs.pop("labels")[0, 1:])
        np.testing.assert_allclose(ours.logits([prompt])[0], model(**inputs).logits[0, :-1], atol=1e-4, rtol=0)
        del (inputs := processor(**asked))["labels"]
        written = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        expected_ids.append(written[0, inputs["input_ids"].shape[1] :].tolist())
    answers = ours.generate_batch(*list(zip(*requests, strict=True))[:2], max_new_tokens=12)
    assert [answer.ids for (answer,) in answers] == expected_ids


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (
            {"model_type": "gemma", "hidden_size": 2048, "intermediate_size": 16_384, "num_hidden_layers": 18}
            | {"num_attention_heads": 8, "num_key_value_heads": 1},
            2_923_466_480,
        ),
        ({"model_type": "gemma2"}, 3_032_242_416),
    ],
)
def test_the_3b_paligemmas_have_as_many_parameters(transformers, torch, text, count):
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    vision |= {"model_type": "siglip_vision_model", "patch_size": 14, "vision_use_head": False}
    sparse = {"model_type": "paligemma", "text_config": text | {"vocab_size": 257_216}, "vision_config": vision}
    sparse["projection_dim"] = text.get("hidden_size", 2304)
    ours, config = read_architecture(sparse, ""), transformers.PaliGemmaConfig.from_dict(json.loads(json.dumps(sparse)))
    assert ours == read_architecture(config.to_dict(), "")
    with torch.device("meta"):
        theirs = transformers.PaliGemmaForConditionalGeneration(config).num_parameters()
    assert trees.count(Vlm(ours).shapes()) == theirs == count


def test_the_4b_gemma3_has_the_same_shapes(transformers, torch):
    # The released config.json, in the keys of `transformers` 4.
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    vision |= {"model_type": "siglip_vision_model", "image_size": 896, "patch_size": 14, "vision_use_head": False}
    released = {"model_type": "gemma3", "text_config": text, "vision_config": vision, "mm_tokens_per_image": 256}
    ours, config = (
        read_architecture(released, "4B"),
        transformers.Gemma3Config.from_dict(json.loads(json.dumps(released))),
    )
    assert ours == read_architecture(config.to_dict(), "4B")
    assert (ours.tokens_per_view, len(ours.decoder.local_layers), ours.decoder.rotary.factor) == (256, 29, 8)
    with torch.device("meta"):
        theirs = list(transformers.Gemma3ForConditionalGeneration(config).parameters())
    shapes = trees.by_name(Vlm(ours).shapes())
    assert trees.count(shapes) == sum(parameter.numel() for parameter in theirs) == 4_300_079_472
    layers = [
        (leaf.shape[0], leaf.shape[1:]) if "/blocks/" in name else (1, leaf.shape) for name, leaf in shapes.items()
    ]
    flat = [(p.shape[0], p[0].numel()) if p.ndim == 4 else p.shape for p in theirs]
    assert sorted(sorted(shape) for count, shape in layers for _ in range(count)) == sorted(map(sorted, flat))


def renamed(module, names):
    """A PyTorch module's weights as one of our trees."""
    found = {}
    for name, tensor in module.named_parameters():
        is_kernel = tensor.ndim == 2 and name != "latents"
        for pattern, replacement in (names | {"weight": "kernel" if is_kernel else "scale", r"\.": "/"}).items():
            name = re.sub(pattern, replacement, name)
        found[name] = tensor.detach().numpy().T if is_kernel else tensor.detach().numpy()
    return trees.from_names(found)


def test_the_resampler_and_the_gated_layers_equal_idefics(transformers, torch):
    from transformers.models.idefics.modeling_idefics import IdeficsGatedCrossAttentionLayer
    from transformers.models.idefics.perceiver import IdeficsPerceiverResampler

    sizes = {name: DECODER[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    config = transformers.IdeficsConfig(**sizes, vision_config={"embed_dim": 32}, attn_implementation="eager")
    projections = {"q_proj": "query", "k_proj": "key", "v_proj": "value", r"o(utput)?_proj": "out"}
    resampler, features = shaken(torch, IdeficsPerceiverResampler(config, 32, 2, 3, 8, 5)), torch.randn(4, 16, 32)
    names = {
        r"blocks\.(\d)\.0\.(\w+_proj)": r"\1.attention.\2",
        r"blocks\.(\d)\.\d": r"\1",
        "^layer_norm": "final_norm",
    }
    names |= {"context_layer": "feature", "latents_layer": "latent", "ln": "mlp_norm", "fc": "up", "c_proj": "down"}
    ours = PerceiverResampler(Resampler(latents=5, depth=2, heads=3, head_width=8, every=1), Compute())
    latents = resampler(features)
    found = jax.jit(ours.apply)({"params": renamed(resampler, names | projections)}, features.numpy())
    np.testing.assert_allclose(found, latents, atol=1e-5)

    layer, x = shaken(torch, IdeficsGatedCrossAttentionLayer(config, 0)), torch.randn(2, 6, 48)
    layer.alpha_cross_attn.data[:], layer.alpha_dense.data[:] = 0.7, -0.4
    view = torch.tensor([[-1, 0, 0, 0, 1, 1], [0, 1, 1, 1, 1, 1]])
    seen = view[..., None] == torch.tensor([0] * 5 + [1] * 5)
    expected = layer(
        x,
        image_hidden_states=latents.reshape(2, 10, 32),
        image_attention_mask=torch.where(seen, 0, -1e30)[:, None],
        cross_attention_gate=seen.any(-1),
    )
    names = {"cross_attn": "attention", "input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    params = renamed(layer, names | projections | {"_proj": ""})
    params["gates"] = np.concatenate([params.pop("alpha_attention"), params.pop("alpha_dense")])
    gated = GatedLayer(read_decoder(sizes, "llama", ""), Compute())
    found = jax.jit(gated.apply)({"params": params}, x.numpy(), latents.reshape(2, 2, 5, 32).numpy(), view.numpy())
    np.testing.assert_allclose(found, expected, atol=1e-5)


SMOL_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:{{ ' ' if m.content[0].type != 'image' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture
def tiny_smolvlm(transformers, torch, tmp_path):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    controls = "<image>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", *tiles
    pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    tokenizer = fast_tokenizer(transformers, *controls)
    transformers.Idefics3Processor(pixels, tokenizer, 4, SMOL_TEMPLATE).save_pretrained(tmp_path / "tiny")
    text = DECODER | {"model_type": "llama", "eos_token_id": 4, "rms_norm_eps": 1e-3, "rope_theta": 300.0}
    config = transformers.SmolVLMConfig(vision_config=TOWER, text_config=text, image_token_id=3, pad_token_id=0)
    shaken(torch, transformers.SmolVLMForConditionalGeneration(config)).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def as_messages(record):
    pictures, messages = iter(map(decode, record.pictures())), []
    for role, (first, *rest) in record.turns:
        parts = [{"type": "text", "text": first}]
        for piece in rest:
            parts += [{"type": "image", "image": next(pictures)}, {"type": "text", "text": piece}]
        messages.append({"role": role, "content": [part for part in parts if part.get("text") != ""]})
    return messages


def tokenized(processor, messages, *, ask=False, **options):
    return processor.apply_chat_template(
        messages,
        add_generation_prompt=ask,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


@pytest.mark.parametrize("crops", [False, True])
def test_a_step_of_tuning_and_its_export(transformers, torch, tiny_smolvlm, conversations, tmp_path, crops):
    """Plain gradient descent, so that the weights move by the gradient. With crops, the tower trains too."""
    rows = json.loads((conversations / "test.json").read_text())[:8]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    changes = {"init_from": str(tiny_smolvlm), "data.train": str(tmp_path / "rows.json"), "data.holdout": 0}
    changes |= {"batch_size": 8, "chat.crops": crops, "freeze.towers": () if crops else ("image",)}
    changes |= {"optimizer.learning_rate": 0.1, "optimizer.warmup": 0, "optimizer.schedule": "constant"}
    changes |= {"optimizer.clip_norm": None, "eval.at_start": False}
    outcome = siglip_jax.train("finetune_vlm", tmp_path / "run", changes, optimizer=optax.identity())

    model = transformers.SmolVLMForConditionalGeneration.from_pretrained(tiny_smolvlm)
    processor = transformers.Idefics3Processor.from_pretrained(tiny_smolvlm, backend="pil")
    model.model.vision_model.requires_grad_(crops)
    records, losses = list(open_source(tmp_path / "rows.json")), []
    with torch.enable_grad():
        for messages in map(as_messages, records):
            inputs = tokenized(processor, messages, do_image_splitting=crops)
            ids, scores = inputs["input_ids"][0], model(**inputs).logits[0].log_softmax(-1)
            for turn in range(1, len(messages), 2):
                start = tokenized(processor, messages[:turn], ask=True, do_image_splitting=crops)["input_ids"].shape[1]
                losses += [-scores[n - 1, ids[n]] for n in range(start, start + ids[start:].tolist().index(4) + 1)]
        (loss := torch.stack(losses).mean()).backward()
    assert outcome.loss == pytest.approx(loss.item(), abs=1e-5)
    torch.optim.SGD(model.parameters(), 0.1).step()

    folder = siglip_jax.export(tmp_path / "run", tmp_path / "export")
    exported = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=2e-6, rtol=0)
    processor, ours = transformers.AutoProcessor.from_pretrained(folder, backend="pil"), load(tmp_path / "run")
    assert open_model(folder).description.architecture == ours.description.architecture
    asked = as_messages(records[1])[:-1]
    inputs = tokenized(processor, asked, ask=True)
    np.testing.assert_allclose(
        ours.logits([ours.prepare(records[1].image, asked)])[0], exported(**inputs).logits[0], atol=1e-4, rtol=0
    )
    (answer,) = ours.generate(records[1].image, rows[1]["conversations"][:-1], max_new_tokens=12)
    assert answer.ids == exported.generate(**inputs, max_new_tokens=12)[0, answer.prompt_tokens :].tolist()


def test_smolvlm2_gives_the_same_logits_and_answer_over_several_turns(transformers, torch):
    from transformers.models.smolvlm import SmolVLMImageProcessorPil

    # Its own processor needs torchvision, for video. For pictures it does what this one does.
    name, photo = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", DOCS / "images/cat.jpg"
    tokenizer, pixels = transformers.AutoTokenizer.from_pretrained(name), SmolVLMImageProcessorPil.from_pretrained(name)
    processor = transformers.Idefics3Processor(pixels, tokenizer, 64, tokenizer.chat_template)
    turns = said("<image>\nHow many animals are there?", "1", "Which kind?")
    messages = as_messages(Record("", str(photo), turns=read_turns(turns, 1)))
    inputs, ours = tokenized(processor, messages, ask=True, do_image_splitting=False), load(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(
        **inputs, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    read = ours.read(ours.prepare(photo, turns, crops=False))
    np.testing.assert_allclose(read.logits, expected.logits[0], atol=1e-4, rtol=0)
    (answer,) = ours.answer(read, Sampling(max_new_tokens=6))
    assert answer.ids == expected.sequences[0, answer.prompt_tokens :].tolist()
    assert "cat" in answer.text.lower()


@pytest.fixture(scope="module")
def smolvlm():
    return load(SMOLVLM)


def test_smolvlm_is_shown_the_same_tiles_and_tokens(transformers, smolvlm):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    request = [WIDE, TALL], "In 1999, was <image>  like <image>? Café 12,5"
    for crops in (True, False):
        prompt, inputs = (
            smolvlm.prepare(*request, crops=crops),
            their_inputs(processor, [request], do_image_splitting=crops),
        )
        np.testing.assert_array_equal(np.where(prompt.ids < 0, 49_190, prompt.ids), inputs["input_ids"][0])
        pixels = smolvlm.description.preprocessing.normalise(np.stack([view.pixels for view in prompt.views]))
        np.testing.assert_allclose(pixels, inputs["pixel_values"][0].permute(0, 2, 3, 1), atol=1e-6)


def test_smolvlm_gives_the_same_answer(transformers, torch, smolvlm):
    photo, question = Image.open(DOCS / "images/cat.jpg"), "What animal is this?"
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    inputs = their_inputs(processor, [([photo], question)], do_image_splitting=False)
    expected = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    (answer,) = smolvlm.generate(photo, question, crops=False, max_new_tokens=12)
    assert answer.ids == expected.tolist()
    assert "cat" in answer.text.lower()
