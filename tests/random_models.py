"Small models whose every weight is random, so that no layer can be wrong unnoticed."

from functools import cache
from pydoc_data.topics import topics

import numpy as np

from minitrain.backends.base import get_backend
from minitrain.data.tokenizer import byte_tokenizer, learn_bpe
from minitrain.models.architecture import architecture
from minitrain.models.model import shapes
from minitrain.models.saved import SavedModel, skeleton

BACKENDS = ["torch", "mlx"]
AWKWARD = "It's  2024:\tnaïve বাংলা 🙂!\n\n  they'LL pay $1234.50  "
TEXTS = [topics["with"], topics["for"], *[AWKWARD] * 20]


@cache
def small_bpe():
    return learn_bpe(TEXTS, 500)


def random_model(family="llama", tokenizer=None, **settings):
    tokenizer, rng = tokenizer or byte_tokenizer(), np.random.default_rng(0)
    sizes = {"vocab_size": tokenizer.vocab_size, "context": 64, "layers": 2, "dim": 32, "heads": 4}
    arch = architecture(family, **sizes | settings)
    wanted = shapes(skeleton(get_backend("torch"), arch))
    weights = {
        name: rng.normal(1 if name.endswith("norm.weight") else 0, 0.25, shape).astype("f4")
        for name, shape in wanted.items()
    }
    return SavedModel(arch, tokenizer, wanted, weights.__getitem__)


def built(saved, backend="torch"):
    return skeleton(get_backend(backend), saved.arch).filled(saved.read)


def logits_of(model, ids):
    with model.B.inference(model):
        return model.B.numpy(model.logits(model.B.array(np.array(ids, np.int32))))
