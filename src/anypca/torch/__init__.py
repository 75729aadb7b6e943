"""PyTorch layers, and moments summed across ranks."""

from anypca._extras import require

require("torch", "torch")

from anypca.torch._distributed import all_reduce  # noqa: E402
from anypca.torch._pca import PCA  # noqa: E402
from anypca.torch._whitening import BatchWhitening  # noqa: E402

__all__ = ["PCA", "BatchWhitening", "all_reduce"]

# Pickles name a class by its module.
PCA.__module__ = BatchWhitening.__module__ = __name__
