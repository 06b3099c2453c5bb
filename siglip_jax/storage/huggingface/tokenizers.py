"""A checkpoint's tokenizer, as `transformers` applies it."""

import tokenizers
from etils import epath
from tokenizers import normalizers

from siglip_jax.data.tokenizer import Tokenizer, read_definition, without_punctuation
from siglip_jax.errors import UserError
from siglip_jax.storage.huggingface.repository import Repository


def read_tokenizer(repository: Repository, *, length: int) -> Tokenizer:
    settings = repository.json("special_tokens_map.json") | repository.json("tokenizer_config.json")
    is_siglip = settings.get("tokenizer_class") == "SiglipTokenizer"
    if path := repository.file("tokenizer.json"):
        definition = read_definition(path)
    elif is_siglip and (path := repository.file("spiece.model")):
        definition = _from_sentencepiece(path)
    else:
        raise UserError(f"{repository.name} has no tokenizer.json. Save the model's processor beside it.")
    if is_siglip:
        # The class deletes all ASCII punctuation; the released tokenizer.json keeps /, < and >.
        definition.normalizer = normalizers.Sequence([*without_punctuation(), *filter(None, [definition.normalizer])])
    if settings.get("tokenizer_class") == "Siglip2Tokenizer":  # The class lowers the case, whatever the files say.
        settings |= {"do_lower_case": True}
    return Tokenizer.with_settings(definition, settings, length=length)


def _from_sentencepiece(path: epath.Path) -> tokenizers.Tokenizer:
    """`transformers` saves SigLIP's tokenizer in this form alone."""
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    pieces, spec = [(piece.piece, piece.score) for piece in proto.pieces], proto.trainer_spec
    definition = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, spec.unk_id, spec.byte_fallback))
    if character_map := proto.normalizer_spec.precompiled_charsmap:
        squeeze = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
        definition.normalizer = normalizers.Sequence([normalizers.Precompiled(character_map), squeeze])
    definition.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    eos = pieces[spec.eos_id][0], spec.eos_id
    definition.post_processor = tokenizers.processors.TemplateProcessing(f"$A {eos[0]}", special_tokens=[eos])
    return definition
