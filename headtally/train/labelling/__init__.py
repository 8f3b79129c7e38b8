"""Head points for images that have none: from a teacher model, or from plain totals."""
