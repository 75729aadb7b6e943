"""Real arrays to time: from public models, and from the text, images and tables in packages.

Each is made once and kept in the user's cache folder. Run this file to make them all.
"""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np
from platformdirs import user_cache_path
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d

from anypca.bench import Workload

CACHE = user_cache_path("anypca") / "benchmarks"

GPT2 = "distilbert/distilgpt2"
BERT = "google-bert/bert-base-uncased"
DINO = "facebook/dinov2-small"

PASSAGES, PASSAGE_TOKENS = 128, 128
CROPS_PER_IMAGE, CROP_PIXELS = 24, 224
PATCHES, PATCH_PIXELS = 20_000, 16
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH = 8

# "A few" components are this many, or an eighth of a narrow table's.
FEW = 10


def _model(name: str, **options):
    from transformers import AutoModel

    return AutoModel.from_pretrained(name, **options).requires_grad_(False)


def _hidden_states(name: str, layer: int, **options) -> np.ndarray:
    """One row for each token of passages from Python's language reference."""
    import torch
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), _model(name, **options)
    words = " ".join(topics.values()).split()
    # A word is at least one token, so every passage fills its window.
    starts = np.linspace(0, len(words) - PASSAGE_TOKENS, PASSAGES, dtype=int)
    passages = [" ".join(words[start : start + PASSAGE_TOKENS]) for start in starts]
    tokens = tokenizer(passages, truncation=True, max_length=PASSAGE_TOKENS, return_tensors="pt")
    states = [
        model(batch, output_hidden_states=True).hidden_states[layer]
        for batch in tokens.input_ids.split(BATCH)
    ]
    return torch.cat(states).flatten(0, 1).numpy()


def _patch_features() -> np.ndarray:
    import torch

    images = datasets.load_sample_images().images
    crops = np.concatenate([_patches(image, CROP_PIXELS, CROPS_PER_IMAGE) for image in images])
    pixels = torch.tensor((crops / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION, dtype=torch.float32)
    model = _model(DINO)
    tokens = [model(batch).last_hidden_state for batch in pixels.permute(0, 3, 1, 2).split(BATCH)]
    return torch.cat(tokens)[:, 1:].flatten(0, 1).numpy()  # The first is the class token.


def _patches(image: np.ndarray, pixels: int, count: int) -> np.ndarray:
    return extract_patches_2d(image, (pixels, pixels), max_patches=count, random_state=0)


def _flower_patches() -> np.ndarray:
    image = datasets.load_sample_image("flower.jpg")
    return _patches(image, PATCH_PIXELS, PATCHES).reshape(PATCHES, -1) / 255


MAKERS: dict[str, Callable[[], np.ndarray]] = {
    "gpt2-hidden": functools.partial(_hidden_states, GPT2, layer=3, num_hidden_layers=4),
    "bert-hidden": functools.partial(_hidden_states, BERT, layer=6, num_hidden_layers=6),
    "layernorm": functools.partial(_hidden_states, GPT2, layer=-1),  # After the last LayerNorm.
    "dino-patches": _patch_features,
    "token-table": lambda: _model(BERT).get_input_embeddings().weight.numpy(),
    "mlp-weight": lambda: _model(GPT2).h[3].mlp.c_proj.weight.numpy(),
    "flower": _flower_patches,
    "digits": lambda: datasets.load_digits().data,
    "breast-cancer": lambda: datasets.load_breast_cancer().data,
    "wine": lambda: datasets.load_wine().data,
}


def load(name: str) -> np.ndarray:
    """The float32 array of that name, of shape (n, d)."""
    path = CACHE / f"{name}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part.npy")
        np.save(unfinished, np.ascontiguousarray(MAKERS[name](), dtype=np.float32))
        unfinished.replace(path)
    return np.load(path, mmap_mode="r")


def workloads(name: str) -> dict[str, Workload]:
    """The array with a few components, a quarter of them, and all."""
    x = load(name)
    rank = min(x.shape)
    counts = {"few": min(FEW, rank // 8), "quarter": rank // 4, "all": rank}
    return {size: Workload(name, x.shape, k, data=x) for size, k in counts.items()}


if __name__ == "__main__":
    for name in MAKERS:
        print(name, load(name).shape, flush=True)
    print(f"They are in {CACHE}")
