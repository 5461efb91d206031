"""Reading summary statistics: `delimited` finds the fields, `dialects` their roles."""
