import pytest

from tests.language.checkpoints import write_conversations, write_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def conversations(pairs, tmp_path_factory):
    """A folder with train.json and test.json, in LLaVA's form."""
    return write_conversations(pairs, tmp_path_factory.mktemp("conversations"))


@pytest.fixture(scope="session")
def captioning(trained, llama, pairs):
    """Overrides that make the caption config tiny."""
    data = {"data.train": str(pairs / "train.jsonl"), "data.eval": str(pairs / "test.jsonl")}
    sizes = {"batch_size": 16, "total_examples": 16 * 120, "caption.length": 8, "log_every": 1}
    models = {"init_from": str(trained), "caption.language_model": str(llama)}
    return data | sizes | models | {"optimizer.learning_rate": 0.02, "checkpoint_every": 100, "keep_checkpoints": 2}


@pytest.fixture(scope="session")
def captioner(captioning, tmp_path_factory):
    """A finished caption run on eight devices, which tests must not change."""
    import siglip_jax

    folder = tmp_path_factory.mktemp("captioner")
    siglip_jax.train("caption", folder, captioning)
    return folder
