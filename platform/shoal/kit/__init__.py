"""Parts for trainer authors: a gradient stage with exact accumulation, and its optimizer."""
