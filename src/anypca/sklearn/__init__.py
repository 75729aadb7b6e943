"""scikit-learn's PCA estimators, computed by anypca. Change the import, and nothing else."""

from anypca._extras import require

require("sklearn", "sklearn")

from anypca.sklearn._incremental import IncrementalPCA  # noqa: E402
from anypca.sklearn._kernel import KernelPCA  # noqa: E402
from anypca.sklearn._pca import PCA  # noqa: E402

__all__ = ["PCA", "IncrementalPCA", "KernelPCA"]

# Pickles name a class by its module.
PCA.__module__ = IncrementalPCA.__module__ = KernelPCA.__module__ = __name__
