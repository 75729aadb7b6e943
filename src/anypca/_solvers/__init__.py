"""One file per method. Each finds the leading eigenpairs of XᵀX for a view X of unit norm."""
