"""Published Genes and Capsules: validation, quality scoring and search."""
