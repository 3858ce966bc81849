"""Finding out which dtypes are safe for a model, its data and the machine."""
