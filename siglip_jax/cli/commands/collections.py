"""The commands that embed, search and score a whole data set."""

import argparse
import dataclasses
from argparse import Namespace
from pathlib import Path

import siglip_jax
from siglip_jax.cli.arguments import DATA, EMBEDDINGS, Commands, add_dtype, positive
from siglip_jax.cli.commands.using import add_reranking
from siglip_jax.cli.output import Output, table


def add_commands(command: Commands) -> None:
    embed = command("embed", _embed, "Write the image embeddings of a data set.", model=True)
    embed.add_argument("data", metavar="DATA", help=DATA)
    embed.add_argument("--out", required=True, metavar="FILE.parquet")
    embed.add_argument("--overwrite", action="store_true", help="replace embeddings from another model or other data")
    embed.add_argument("--shard", default="0/1", metavar="I/N", help="embed one of N shares, into FILE-I-of-N.parquet")
    embed.add_argument("--captions", action="store_true", help="embed the captions too, for distillation")
    add_dtype(embed)

    search = command("search", _search, "Search embeddings by text or by image.")
    search.add_argument("paths", nargs="+", metavar="PATH", help=EMBEDDINGS)
    search.add_argument("query", nargs="?", metavar="QUERY", help="a text, or the path of an image file")
    search.add_argument("--image", metavar="IMAGE", help="search by this image")
    search.add_argument("--top", type=positive, default=10, metavar="K")
    search.add_argument("--model", metavar="MODEL", help="where the file's model is, if it has moved")
    search.add_argument("--sheet", metavar="PNG", help="draw the hits")
    add_reranking(search, "a text's")
    _add_filters(search)

    duplicates = command("duplicates", _duplicates, "List the pairs of images whose embeddings are nearly alike.")
    duplicates.add_argument("paths", nargs="+", metavar="PATH", help=EMBEDDINGS)
    duplicates.add_argument("--threshold", type=float, default=0.95, metavar="COSINE", help="the lowest to list (0.95)")
    _add_filters(duplicates)

    score = command("score", _score, "Score how well each caption of a data set fits its image.", model=True)
    score.add_argument("data", metavar="DATA", help=DATA)
    score.add_argument("--out", required=True, metavar="FILE.parquet")
    score.add_argument("--figure", metavar="PNG", help="draw the histogram")
    add_dtype(score)


def _embed(args: Namespace) -> Output:
    options = {name: getattr(args, name) for name in ("overwrite", "shard", "dtype", "captions")}
    fields = dataclasses.asdict(result := siglip_jax.embed(args.model, args.data, args.out, **options))
    counts = ", ".join(f"{fields[kind]:,} {kind}" for kind in ("added", "changed", "unchanged", "removed"))
    skipped = f"; {len(result.skipped):,} unreadable images were left out" if result.skipped else ""
    return Output(fields, f"{result.num_images:,} embeddings are in {result.path} ({counts}){skipped}")


def _search(args: Namespace) -> Output:
    from siglip_jax.data.images import SUFFIXES

    paths, text, image = args.paths, args.query, args.image
    # argparse gives PATH every word that it can.
    if text is None and len(paths) > 1 and not (image or paths[-1].endswith(".parquet")):
        *paths, text = paths
    if text and not image and len(text) < 255 and Path(text).suffix.lower()[1:] in SUFFIXES:
        text, image = None, text
    options = {name: getattr(args, name) for name in ("top", "name", "label", "model", "sheet", "rerank", "rerank_top")}
    hits = siglip_jax.search(paths, text, image=image, **options)
    rows = [
        (*[hit.probability] * bool(args.rerank), hit.score, hit.image, next(iter(hit.captions), "")) for hit in hits
    ]
    return Output({"query": text or image, "hits": [dataclasses.asdict(hit) for hit in hits]}, table(rows))


def _duplicates(args: Namespace) -> Output:
    pairs = siglip_jax.duplicates(args.paths, threshold=args.threshold, name=args.name, label=args.label)
    text = table((pair.score, pair.first.image, pair.second.image) for pair in pairs)
    fields = {"duplicates": [dataclasses.asdict(pair) for pair in pairs]}
    return Output(fields, text or f"No two images have a cosine of {args.threshold} or more.")


def _score(args: Namespace) -> Output:
    result = siglip_jax.score(args.model, args.data, args.out, figure=args.figure, dtype=args.dtype)
    tallest = max(row.pairs for row in result.histogram)
    bars = [(f"{row.low:.3f}", row.pairs, "#" * -(-40 * row.pairs // tallest)) for row in result.histogram]
    thresholds = [
        (f"{row.mismatched_kept:.1%}", row.cosine, row.probability and f"{row.probability:.2g}", f"{row.kept:.1%}")
        for row in result.thresholds
    ]
    skipped = f"; {len(result.skipped):,} unreadable images have no score" if result.skipped else ""
    parts = (
        f"{result.num_pairs:,} pairs are in {result.path}{skipped}",
        table([("cosine", "pairs", ""), *bars]),
        thresholds and table([("mismatched pairs kept", "cosine", "probability", "pairs kept"), *thresholds]),
        result.advice,
    )
    return Output(dataclasses.asdict(result), "\n\n".join(str(part) for part in parts if part))


def _add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", action="append", metavar="PATTERN", help='only images named like "shoes/*"')
    parser.add_argument("--label", action="append", help="only images with this label; repeat either for several")
