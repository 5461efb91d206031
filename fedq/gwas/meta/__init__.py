"""Meta-analysis: each `site` screens its rows and adds to the `sums` that the `study` asks for."""
