"""Output formats: rows, heat maps, pre-labels and the report."""
