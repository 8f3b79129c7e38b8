"""The measurements. Each function that `runner.SECTIONS` lists yields tables and checks."""
