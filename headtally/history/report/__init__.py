"""`headtally report`: a self-contained HTML page and CSV files for a range of the history."""
